"""The one attention function that the transformer calls, whatever the layout."""

from torch import Tensor

from ..attention.kernel import Attend
from . import ulysses
from .mesh import Mesh
from .ring import ring_attention


class ShardedAttention:
    """Attention over a sequence whose rows are spread over the mesh. All lengths are fixed when it is built."""

    def __init__(self, mesh: Mesh, attend: Attend, rows: int, heads: int) -> None:
        layout = mesh.layout
        self._mesh, self._attend = mesh, attend
        self._group_rows = layout.ulysses_rows(layout.place(mesh.rank).ring, rows)
        self._group_heads = layout.ulysses_heads(mesh.rank, heads)
        self._ring_rows = layout.ring_rows(rows)

    def __call__(self, project: ulysses.Project) -> Tensor:
        """[own rows, heads × D]."""
        mesh = self._mesh
        q, k, v = ulysses.to_heads(mesh.ulysses, project, self._group_rows, self._group_heads)
        out = ring_attention(mesh.ring, self._attend, q, k, v, self._ring_rows)
        del q, k, v
        return ulysses.to_rows(mesh.ulysses, out, self._group_rows, self._group_heads)
