"""Setting a sequence up on one rank: everything about its tokens that no step changes."""

import torch
from torch import Tensor

from ..attention.kernel import Attend
from ..attention.pattern import PatternAttention
from ..ops.adaln_index import AdaLNIndex
from ..ops.reference import REFERENCE_OPS, Ops
from ..ops.rope import RoPE
from ..parallel.attention import ShardedAttention
from ..parallel.mesh import Mesh
from ..weights.loader import Weights
from .conditioning import Modality
from .dit import DiT
from .forward_context import ForwardContext
from .packing import Packing, overlap
from .text_refiner import TextRefiner


def set_up_sequence(
    dit: DiT,
    weights: Weights,
    text: Tensor,
    packing: Packing,
    mesh: Mesh,
    dense: Attend,
    pattern: PatternAttention | None = None,
    ops: Ops = REFERENCE_OPS,
) -> ForwardContext:
    """Build the context of a sequence's forwards. `text` is [L, text_dim] on the host. No rank talks to another."""
    tokens = mesh.layout.tokens(mesh.rank, len(packing))
    projected = mesh.layout.projected_tokens(mesh.rank, len(packing))
    positions = packing.positions[projected.start : projected.stop]
    return ForwardContext(
        conditions=_embed_conditions(dit, weights, text, packing, tokens),
        audio_tokens=overlap(packing.audio, tokens),
        video_tokens=overlap(packing.video, tokens),
        adaln_index=AdaLNIndex.of(packing.runs(tokens), dit.device),
        rope=RoPE.of(positions, torch.tensor(dit.config.rope_frequencies), dit.device, dit.dtype),
        attention=ShardedAttention(mesh, dense, len(packing), dit.config.heads, pattern),
        tp_all_reduce=mesh.tensor.all_reduce,
        ops=ops,
    )


def _embed_conditions(dit: DiT, weights: Weights, text: Tensor, packing: Packing, tokens: range) -> Tensor:
    """Embed the text, keyframe and reference tokens that are among `tokens`."""
    embedded = [torch.empty(0, dit.config.hidden, dtype=dit.dtype, device=dit.device)]
    if local := overlap(packing.text, tokens):
        embedded.append(TextRefiner(dit.config, weights)(weights.place(text))[local.start : local.stop])
    for segment, modality, latents in packing.conditions:
        local = overlap(segment, tokens)
        embed = dit.video_in if modality is Modality.VIDEO else dit.audio_in
        embedded.append(embed(latents[local.start : local.stop].to(dit.device)).to(dit.dtype))
    return torch.cat(embedded)
