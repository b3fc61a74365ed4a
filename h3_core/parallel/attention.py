"""The one attention function that the transformer calls, whatever the layout."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from ..attention.kernel import Attend
from ..attention.sparse.vsa import SparseAttention
from .layout import QKV
from .mesh import Mesh
from .ring import ring_attention
from .ulysses import Projection, Ulysses


class ShardedAttention:
    """Attention over a sequence whose rows are spread over the mesh. All lengths are fixed when it is built."""

    def __init__(
        self, mesh: Mesh, attend: Attend, rows: int, heads: int, sparse: SparseAttention | None = None
    ) -> None:
        layout, self._mesh, self._attend, self._sparse = mesh.layout, mesh, attend, sparse
        self._rows = layout.ulysses_rows(layout.place(mesh.rank).ring, rows)
        self._ring_rows, self._heads = layout.ring_rows(rows), len(layout.heads(mesh.rank, heads))
        self._ulysses = Ulysses(mesh.ulysses, self._rows, layout.ulysses_heads(mesh.rank, heads), layout.waves)

    def __call__(self, projection: Projection) -> tuple[Tensor, Tensor | None]:
        """[own rows, heads × D], and under sparse attention the coarse result, [tiles, heads × D]."""
        link, rows = self._mesh.ulysses, self._rows
        if link.size == 1:
            out, coarse = self._own(projection.qkv(projection.input(), 0))
            return out.flatten(1), None if coarse is None else coarse.flatten(1)
        waves, fine, rough = iter(self._ulysses.waves), list[Callable[[Tensor], None]](), []
        for qkv in self._arrivals(projection):
            (out, coarse), wave = self._own(qkv), next(waves)
            del qkv
            fine.append(self._ulysses.send_back(out, wave, rows))
            if coarse is not None:  # every member needs all tiles
                rough.append(self._ulysses.send_back(coarse.repeat(link.size, 1, 1), wave, [len(coarse)] * link.size))
        return self._joined(fine, out, rows[link.rank]), None if coarse is None else self._joined(
            rough, out, len(coarse)
        )

    def _arrivals(self, projection: Projection) -> Iterator[Sequence[Tensor]]:
        if self._mesh.layout.exchange == QKV:
            return self._ulysses.exchanging_qkv(projection)
        return self._ulysses.gathering_input(projection)

    def _own(self, qkv: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        q, k, v = qkv
        if self._sparse is not None:
            return self._sparse(q, k, v)
        return ring_attention(self._mesh.ring, self._attend, q, k, v, self._ring_rows), None

    def _joined(self, arrivals: Sequence[Callable[[Tensor], None]], like: Tensor, rows: int) -> Tensor:
        result = like.new_empty(rows, self._heads, like.shape[-1])
        for place in arrivals:
            place(result)
        return result.flatten(1)
