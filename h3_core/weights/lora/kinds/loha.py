"""LoHa: an adapter that adds the elementwise product of two low-rank matrices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from ....ops.lora import UPDATE_TOKENS, FullUpdate, LowRankUpdate, MatrixUpdate, Place
from ....runtime.memory import chunks
from ...key_maps import FusedOrder
from ...safetensors_file import Stored
from ..changes import AdapterKind, Change, ChangeReader, Cut, MisfitError, product_shape

MAX_FORMED_VALUES = 2**25  # in the matrices that one call forms at a time


@dataclass(frozen=True, kw_only=True)
class LoHaChange(AdapterKind):
    roles = ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")

    ups: tuple[Stored, Stored]
    downs: tuple[Stored, Stored]

    @classmethod
    def of(cls, tensors: Mapping[str, Stored], order: FusedOrder) -> Change:
        up1, down1, up2, down2 = (tensors[role] for role in cls.roles)
        return cls(ups=(up1, up2), downs=(down1, down2), order=order)

    @property
    def tensors(self) -> tuple[Stored, ...]:
        return *self.ups, *self.downs

    @property
    def shape(self) -> tuple[int, ...]:
        first, second = map(product_shape, self.ups, self.downs)
        if first != second:
            raise MisfitError(f"Its two matrices are {list(first)} and {list(second)}: export it again")
        return first

    @property
    def rank(self) -> int:
        return self.downs[0].shape[0]

    def shard(self, reader: ChangeReader, cut: Cut, place: Place) -> MatrixUpdate:
        up1, up2 = (place(reader.rows_of(up, self.order, cut)) for up in self.ups)
        down1, down2 = (place(reader.view(down)[:, cut.columns]) for down in self.downs)
        return LoHaUpdate(up1, down1, up2, down2, self.scale)


@dataclass(frozen=True)
class LoHaUpdate:
    """`scale · (up1 · down1) ⊙ (up2 · down2)`.

    That equals a plain LoRA with one rank for each pair of ranks of the two. It would take too much memory to keep, so
    each call forms it. Where the ranks are high, forming the whole matrix a few rows at a time is cheaper.
    """

    up1: Tensor  # [units, unit, rank]
    down1: Tensor  # [rank, inputs]
    up2: Tensor
    down2: Tensor
    scale: float

    def apply_(self, y: Tensor, x: Tensor) -> None:
        up1, down1, up2, down2 = (matrix.to(x.dtype) for matrix in (self.up1, self.down1, self.up2, self.down2))
        units, unit, _ = up1.shape
        inputs = down1.shape[1]
        pair_values = len(down1) * len(down2) * (units * unit + inputs)
        if pair_values <= min(units * unit * inputs, MAX_FORMED_VALUES):
            up = (up1[..., None] * up2[..., None, :]).flatten(2)
            update = LowRankUpdate(up, (down1[:, None] * down2).flatten(0, 1), self.scale)
            for tokens in chunks(len(x), UPDATE_TOKENS):
                update.apply_(y[tokens], x[tokens])
            return
        for some in chunks(units, max(1, MAX_FORMED_VALUES // (2 * unit * inputs))):
            FullUpdate((up1[some] @ down1).mul_(up2[some] @ down2), self.scale).apply_(y[:, some], x)

    def dense(self) -> Tensor:
        return self.scale * (self.up1.float() @ self.down1.float()) * (self.up2.float() @ self.down2.float())
