"""The one attention function that the transformer calls, whatever the layout."""

from torch import Tensor

from ..attention.kernel import Attend
from ..attention.vsa import SparseAttention
from . import ulysses
from .mesh import Mesh
from .ring import ring_attention


class ShardedAttention:
    """Attention over a sequence whose rows are spread over the mesh. All lengths are fixed when it is built."""

    def __init__(
        self, mesh: Mesh, attend: Attend, rows: int, heads: int, sparse: SparseAttention | None = None
    ) -> None:
        layout = mesh.layout
        self._mesh, self._attend, self._sparse = mesh, attend, sparse
        self._group_rows = layout.ulysses_rows(layout.place(mesh.rank).ring, rows)
        self._group_heads = layout.ulysses_heads(mesh.rank, heads)
        self._ring_rows = layout.ring_rows(rows)

    def __call__(self, project: ulysses.Project) -> tuple[Tensor, Tensor | None]:
        """[own rows, heads × D], and under sparse attention the coarse result, [tiles, heads × D]."""
        link, heads = self._mesh.ulysses, self._group_heads
        q, k, v = ulysses.to_heads(link, project, self._group_rows, heads)
        if self._sparse is None:
            out, coarse = ring_attention(self._mesh.ring, self._attend, q, k, v, self._ring_rows), None
        else:  # heads are independent, and every member needs all tiles
            out, coarse = self._sparse(q, k, v)
            coarse = ulysses.to_rows(link, coarse.repeat(link.size, 1, 1), [len(coarse)] * link.size, heads)
        del q, k, v
        return ulysses.to_rows(link, out, self._group_rows, heads), coarse
