"""Planning a run once: everything about this rank's tokens that no step changes."""

import torch
from torch import Tensor

from ..attention.kernel import Attend
from ..attention.sparse.vsa import AttendTiles, SparseAttention
from ..attention.sparse.vsa_tiles import Sparsity, Tiling
from ..ops.adaln_index import AdaLNIndex
from ..ops.reference import REFERENCE_OPS, Ops
from ..ops.rope import RoPE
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
    ops: Ops = REFERENCE_OPS,
) -> Plan:
    """`text` is [L, text_dim] on the host. Nothing here talks to another rank."""
    config, tokens = dit.config, mesh.layout.tokens(mesh.rank, len(packing))
    fixed = [torch.empty(0, config.hidden, dtype=dit.dtype, device=dit.device)]
    if own := overlap(packing.text, tokens):
        fixed.append(TextRefiner(config, weights)(weights.place(text))[own.start : own.stop])
    for segment, modality, values in packing.anchors:
        own, embed = overlap(segment, tokens), dit.video_in if modality is Modality.VIDEO else dit.audio_in
        fixed.append(embed(values[own.start : own.stop].to(dit.device)).to(dit.dtype))
    attention = tiles = None
    if sparse:
        tiling = Tiling(packing.segments, sparse[0])
        attention = SparseAttention(tiling, attend, sparse[1], dit.device)
        tiles = (tiling.slot_of_token[tokens.start : tokens.stop] // sparse[0].tile).to(dit.device)
    sharded = ShardedAttention(mesh, attend, len(packing), config.heads, attention)
    projected = mesh.layout.projected_tokens(mesh.rank, len(packing))
    positions = packing.positions[projected.start : projected.stop]
    return Plan(
        fixed=torch.cat(fixed),
        audio=overlap(packing.audio, tokens),
        video=overlap(packing.video, tokens),
        adaln_index=AdaLNIndex.of(packing.runs(tokens), dit.device),
        rope=RoPE.of(positions, torch.tensor(config.rope_frequencies), dit.device, dit.dtype),
        attention=sharded,
        tp_all_reduce=mesh.tensor.all_reduce,
        ops=ops,
        tiles=tiles,
    )
