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
    """Attention over a sequence whose tokens are spread over the mesh. All lengths are fixed when it is built."""

    def __init__(
        self, mesh: Mesh, attend: Attend, tokens: int, heads: int, sparse: SparseAttention | None = None
    ) -> None:
        layout, self._mesh, self._attend, self._sparse = mesh.layout, mesh, attend, sparse
        self._tokens = layout.ulysses_tokens(layout.place(mesh.rank).ring, tokens)
        self._ring_tokens, self._heads = layout.ring_tokens(tokens), len(layout.heads(mesh.rank, heads))
        self._ulysses = Ulysses(mesh.ulysses, self._tokens, layout.ulysses_heads(mesh.rank, heads), layout.head_chunks)

    def __call__(self, projection: Projection) -> tuple[Tensor, Tensor | None]:
        """[own tokens, heads × D], and under sparse attention the coarse result, [tiles, heads × D]."""
        link, tokens = self._mesh.ulysses, self._tokens
        if link.size == 1:
            out, coarse = self._own(projection.qkv(projection.input(), 0))
            return out.flatten(1), None if coarse is None else coarse.flatten(1)
        head_chunks, fine, rough = iter(self._ulysses.head_chunks), list[Callable[[Tensor], None]](), []
        for qkv in self._arrivals(projection):
            (out, coarse), head_chunk = self._own(qkv), next(head_chunks)
            del qkv
            fine.append(self._ulysses.send_back(out, head_chunk, tokens))
            if coarse is not None:  # every member needs all tiles
                rough.append(
                    self._ulysses.send_back(coarse.repeat(link.size, 1, 1), head_chunk, [len(coarse)] * link.size)
                )
        return self._joined(fine, out, tokens[link.rank]), None if coarse is None else self._joined(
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
        return ring_attention(self._mesh.ring, self._attend, q, k, v, self._ring_tokens), None

    def _joined(self, arrivals: Sequence[Callable[[Tensor], None]], like: Tensor, tokens: int) -> Tensor:
        result = like.new_empty(tokens, self._heads, like.shape[-1])
        for place in arrivals:
            place(result)
        return result.flatten(1)
