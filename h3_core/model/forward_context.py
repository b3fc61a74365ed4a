"""Planning a run once: everything about this rank's rows that no step changes."""

import torch
from torch import Tensor

from ..attention.kernel import Attend
from ..attention.sparse.vsa import AttendTiles, SparseAttention
from ..attention.sparse.vsa_tiles import Sparsity, Tiling
from ..ops.adaln_index import Bands
from ..ops.reference import PLAIN, Operations
from ..ops.rope import Rotary
from ..parallel.attention import ShardedAttention
from ..parallel.mesh import Mesh
from ..weights.loader import Weights
from .conditioning import Modality
from .dit import DiT, Plan, TextRefiner
from .packing import Packing, overlap


def plan_run(
    dit: DiT,
    weights: Weights,
    text: Tensor,
    packing: Packing,
    mesh: Mesh,
    attend: Attend,
    sparse: tuple[Sparsity, AttendTiles] | None = None,
    operations: Operations = PLAIN,
) -> Plan:
    """`text` is [L, text_dim] on the host. Nothing here talks to another rank."""
    config, rows = dit.config, mesh.layout.rows(mesh.rank, len(packing))
    fixed = [torch.empty(0, config.hidden, dtype=dit.dtype, device=dit.device)]
    if own := overlap(packing.text, rows):
        fixed.append(TextRefiner(config, weights)(weights.place(text))[own.start : own.stop])
    for segment, modality, values in packing.anchors:
        own, embed = overlap(segment, rows), dit.video_in if modality is Modality.VIDEO else dit.audio_in
        fixed.append(embed(values[own.start : own.stop].to(dit.device)).to(dit.dtype))
    attention = tiles = None
    if sparse:
        tiling = Tiling(packing.segments, sparse[0])
        attention = SparseAttention(tiling, attend, sparse[1], dit.device)
        tiles = (tiling.slot_of_row[rows.start : rows.stop] // sparse[0].tile).to(dit.device)
    sharded = ShardedAttention(mesh, attend, len(packing), config.heads, attention)
    projected = mesh.layout.projected_rows(mesh.rank, len(packing))
    positions = packing.positions[projected.start : projected.stop]
    return Plan(
        fixed=torch.cat(fixed),
        audio=overlap(packing.audio, rows),
        video=overlap(packing.video, rows),
        bands=Bands.of(packing.runs(rows), dit.device),
        rotary=Rotary.of(positions, torch.tensor(config.rope_frequencies), dit.device, dit.dtype),
        attention=sharded,
        sum_slices=mesh.tensor.all_reduce,
        operations=operations,
        tiles=tiles,
    )
