"""An estimate of the memory that a forward needs beside the weights. It follows the tensors of model/dit.py."""

import math

from ..attention.backends import kitchen, sage
from ..geometry import PATCH
from ..parallel.layout import INT8_INPUT, QKV, Layout
from ..runtime.memory import CHUNK_TOKENS
from .hardware import Card
from .traffic import input_bytes, layout_for
from .workload import ControlNetWork, Share, Workload

# What an 8-bit attention kernel allocates for each value of k.
KITCHEN_WORKSPACE_BYTES = 5  # q, k and v in int8, and a result that is copied to its place
SAGE_WORKSPACE_BYTES = 4  # q and k in int8, and v in up to 16 bits; this one is assumed


def activation_bytes(layout: Layout, share: Share, work: Workload, card: Card) -> int:
    """Return the peak of a forward: what lives throughout, plus the most that one stage of a block adds."""
    dit = work.dit
    rope_tokens = share.tokens if layout.exchange == QKV else share.queries
    throughout = (
        share.tokens * dit.hidden * (1 + work.kept_states)  # the hidden states, and the cache's copies
        + 2 * 4 * 18 * dit.blocks * dit.hidden  # AdaLN's modulation for four timesteps, and its stacked copy
        + rope_tokens * 2 * dit.head_dim
        + share.tokens * 24 * dit.video_channels  # latents and velocities, in float32
        + 4 * dit.hidden * (PATCH**2 * dit.video_channels + dit.audio_channels)  # their layers, in float32 too
    )
    block = _block_values(layout, share, work, card)
    for controlnet in work.controlnets:
        throughout += _controlnet_values(controlnet, share)
        block = max(block, _block_values(layout_for(controlnet, layout), share, controlnet.blocks, card))
    return (throughout + block) * work.value_bytes


def _controlnet_values(controlnet: ControlNetWork, share: Share) -> int:
    """Count what a ControlNet keeps throughout a forward, beside its blocks."""
    sizes = controlnet.blocks.dit
    float32 = 4 // controlnet.blocks.value_bytes
    hint_values = PATCH**2 * (2 * sizes.video_channels + 1)
    layers = sizes.hidden * (sizes.hidden + float32 * hint_values)
    stream = (
        share.tokens * sizes.hidden
        + share.tokens * hint_values * float32 * controlnet.sequences
        + 4 * 18 * sizes.blocks * sizes.hidden  # its modulation
    )
    return layers + controlnet.streams * stream


def _block_values(layout: Layout, share: Share, work: Workload, card: Card) -> int:
    """Count the most values that one stage of a block adds."""
    # Otherwise a quantised layer dequantises its matrix for each call. Older cards, in float32, keep 32-bit sums.
    dequantises = work.weight_bytes is not None and not (work.int8 and card.int8 and work.value_bytes == 2)
    return max(
        _projection_values(layout, share, work, dequantises),
        _attention_values(layout, share, work, card),
        _feed_forward_values(layout, share, work, dequantises),
    )


def _projection_values(layout: Layout, share: Share, work: Workload, dequantises: bool) -> int:
    """Count the values alive while q, k and v are computed."""
    hidden = work.dit.hidden
    values = share.tokens * hidden  # the modulated input
    if layout.exchange == QKV:
        at_once = share.tokens
        outputs = 3 * share.inner
        values += share.tokens * outputs
    else:
        at_once = min(share.tokens, CHUNK_TOKENS)
        outputs = 3 * share.attended
        sent_copies = (layout.ulysses - 1 if layout.ulysses > 2 else 0) + (layout.exchange == INT8_INPUT)
        travelling = sent_copies * share.tokens + share.queries - share.tokens
        values += share.queries * outputs + input_bytes(layout, travelling, work) // work.value_bytes
        if work.weight_bytes is not None:  # a quantised matmul's result, before it is copied to its place
            values += at_once * outputs
    norm_and_rope = min(at_once, CHUNK_TOKENS) * outputs // 2
    if dequantises:  # the rotated input, and the matrix or the 32-bit sums
        sums = 2 * at_once * outputs if work.value_bytes > 2 else 0
        return values + max(norm_and_rope, at_once * hidden + max(hidden * outputs, sums))
    return values + max(norm_and_rope, at_once * hidden // 2)


def _attention_values(layout: Layout, share: Share, work: Workload, card: Card) -> int:
    """Count the values alive during attention."""
    dit = work.dit
    local = share.tokens * share.inner  # one of q, k and v for the rank's own tokens
    gathered = share.queries * share.attended  # and for its own heads
    values = 4 * gathered  # q, k, v and the result
    if layout.ulysses > 1:
        values += local - share.tokens * share.attended  # the other ranks' results, as they arrive
        if layout.ulysses > 2:  # and the packets for them
            values += gathered - share.tokens * share.attended
    if layout.ulysses > 1 and layout.exchange == QKV:
        # The projected q, k and v stay. Of those that travel, two head chunks are alive at once, as sent and received.
        # A transport's thread may hold a third for a moment, which the reserve covers.
        in_flight = min(layout.head_chunks, 2) / layout.head_chunks
        results = (values - 3 * gathered) * (1 - 1 / layout.head_chunks)
        values = max(values if layout.head_chunks == 1 else 0, int(3 * (local + gathered) * in_flight + results))
        values += 3 * local
    if layout.ring > 1:  # the keys and values in use, those arriving, and the float32 result
        values += 4 * max(layout.ring_tokens(work.tokens)) * share.attended + gathered * 4 // work.value_bytes
    if work.gated:  # the block's input, which the coarse result's gate reads
        values += share.tokens * dit.hidden
    return values + _kernel_workspace_bytes(layout, share, work, card) // work.value_bytes


def _kernel_workspace_bytes(layout: Layout, share: Share, work: Workload, card: Card) -> int:
    """Return what the dense or the sparse kernel allocates for itself in a call, which takes one head chunk."""
    head_dim = work.dit.head_dim
    heads = math.ceil(share.attended // head_dim / layout.head_chunks)
    values = share.queries * heads * head_dim
    dense = 0
    if card.dense_backend == kitchen.INT8.backend:  # it takes a few heads at a time
        dense = KITCHEN_WORKSPACE_BYTES * min(values, kitchen.MAX_VALUES)
    elif card.dense_backend == sage.VERSION_2.backend:
        dense = SAGE_WORKSPACE_BYTES * values
    sparse = work.pattern.workspace_bytes(work.segments, heads, head_dim, work.value_bytes, card.sparse_in_int8)
    return max(dense, sparse)


def _feed_forward_values(layout: Layout, share: Share, work: Workload, dequantises: bool) -> int:
    """Count the values alive during the feed-forward, which takes a chunk of tokens at a time."""
    hidden = work.dit.hidden
    at_once = min(share.tokens, CHUNK_TOKENS)
    values = share.tokens * share.inner  # attention's result for all tokens
    if layout.token_chunks > 1:  # the last head chunk, as it is sent and as it arrives
        values += 2 * share.queries * share.attended // layout.head_chunks
    values += at_once * (hidden + 3 * share.ffn)
    if dequantises:
        sums = 4 * at_once * share.ffn if work.value_bytes > 2 else 0
        values += max(2 * hidden * share.ffn, sums)
    return values
