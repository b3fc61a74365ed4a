"""The one attention function that the DiT calls, whatever the layout: Ulysses around Ring around a kernel (USP)."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ..attention.kernel import Attend
from ..attention.pattern import PatternAttention, Position
from ..runtime.memory import chunks
from .layout import QKV
from .mesh import Mesh
from .ring import ring_attention
from .ulysses import Arrival, Ulysses


class Attended(NamedTuple):
    """The result of attention for a span of this rank's tokens."""

    tokens: slice
    out: Tensor  # [tokens, heads × D]
    coarse: Tensor | None  # VSA's coarse result for the same tokens, shaped alike


class ShardedAttention:
    """Attention over a sequence whose tokens are spread over the mesh. All lengths are fixed when it is built."""

    def __init__(
        self, mesh: Mesh, dense: Attend, tokens: int, heads: int, pattern: PatternAttention | None = None
    ) -> None:
        layout = mesh.layout
        self._mesh = mesh
        self._dense = dense
        self._pattern = pattern
        self._local_tokens = layout.tokens(mesh.rank, tokens)
        self._ring_tokens = layout.ring_tokens(tokens)
        self._heads = len(layout.heads(mesh.rank, heads))
        self.ulysses = Ulysses(
            mesh.ulysses,
            layout.ulysses_tokens(layout.place(mesh.rank).ring, tokens),
            layout.ulysses_heads(mesh.rank, heads),
            layout.head_chunks,
            layout.token_chunks,
        )
        # Between few ranks, it is cheaper to exchange a block's input than its q, k and v.
        self.gathers_input = layout.ulysses > 1 and layout.exchange != QKV

    def attend(self, qkv: Sequence[Tensor], position: Position) -> Iterator[Attended]:
        """Compute attention. The result gives this rank's tokens a span at a time, as they come back from the others.

        `qkv` are three of [tokens, heads, D]: this rank's tokens, or if it `gathers_input`, this rank's heads.
        """
        if self._mesh.ulysses.size == 1:
            out, coarse = self._attend_locally(qkv, position)
            return self._spans(out, coarse, slice(0, len(out)))
        ulysses = self.ulysses
        head_chunks = ulysses.select_heads(qkv) if self.gathers_input else ulysses.exchange_heads(qkv)
        early, coarse_arrivals = deque[Arrival](), list[Arrival]()
        for heads in ulysses.head_chunks:
            out, coarse = self._attend_locally(next(head_chunks), position)
            if coarse is not None:
                coarse_arrivals.append(ulysses.share_tiles(coarse, heads))
            if heads is not ulysses.head_chunks[-1]:  # it travels during the next chunk's attention
                early.append(ulysses.return_tokens(out, heads, ulysses.all_tokens))
        # The last has no attention to hide behind. So it goes by tokens, behind the rest of the block.
        late = deque(ulysses.return_tokens(out, heads, tokens) for tokens in ulysses.token_chunks)
        if coarse is not None:
            coarse = coarse.new_empty(len(coarse), self._heads, coarse.shape[2])
            for arrive in coarse_arrivals:
                arrive(coarse)
        return self._as_they_arrive(early, late, out.new_empty(0, self._heads, out.shape[2]), coarse)

    def _attend_locally(self, qkv: Sequence[Tensor], position: Position) -> tuple[Tensor, Tensor | None]:
        q, k, v = qkv
        if self._pattern is not None:
            return self._pattern(q, k, v, position)
        return ring_attention(self._mesh.ring, self._dense, q, k, v, self._ring_tokens), None

    def _as_they_arrive(
        self, early: deque[Arrival], late: deque[Arrival], like: Tensor, coarse: Tensor | None
    ) -> Iterator[Attended]:
        """Put the result together. This runs only once it is iterated, when the caller has freed q, k and v."""
        out = like.new_empty(len(self._local_tokens), *like.shape[1:])
        while early:
            early.popleft()(out)
        for tokens in self.ulysses.token_chunks:
            late.popleft()(out)
            yield from self._spans(out, coarse, self.ulysses.local(tokens))

    def _spans(self, out: Tensor, coarse: Tensor | None, tokens: slice) -> Iterator[Attended]:
        """Yield these tokens in spans short enough to keep the feed-forward's temporaries small."""
        for piece in chunks(tokens.stop - tokens.start):
            span = slice(tokens.start + piece.start, tokens.start + piece.stop)
            yield Attended(span, out[span].flatten(1), None if coarse is None else self._by_token(coarse, span))

    def _by_token(self, coarse: Tensor, span: slice) -> Tensor:
        assert self._pattern is not None and self._pattern.tile_of_token is not None
        tiles = self._pattern.tile_of_token[self._local_tokens.start :][span]
        return coarse.flatten(1)[tiles]
