"""Small random Fun ControlNets, and diffsynth's implementation of them run beside diffusers' transformer."""

import copy
import importlib
import importlib.util
import itertools
import json
import sys
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

from . import layouts, reference

PIXEL_MEAN, PIXEL_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def diffsynth(name):
    """Import one of its modules. Two of its packages are left empty, since they would import all its pipelines need."""
    for package in ("diffsynth", "diffsynth.core"):
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(f"diffsynth.{name}")


def invent(transformer, blocks, seed=0, channels=49):
    """A ControlNet's tensors under Alibaba's names, which within a block are diffusers'."""
    hidden = transformer.config.hidden_size
    network = torch.nn.Module()
    network.control_proj_in = torch.nn.Linear(4 * channels, hidden)
    network.control_blocks = torch.nn.ModuleList(
        copy.deepcopy(transformer.transformer_blocks[0]) for _ in range(blocks)
    )
    network.control_blocks[0].before_proj = torch.nn.Linear(hidden, hidden)
    for block in network.control_blocks:
        block.after_proj = torch.nn.Linear(hidden, hidden)
    return reference.randomise(network, torch.Generator().manual_seed(100 + seed)).state_dict()


def in_comfyui_names(state):
    return layouts.to_native(state, layouts.DIT_NAMES, heads=1)


def save(path, tensors, places=None, **metadata):
    if places is not None:
        metadata["control_blocks_places"] = json.dumps(places)
    return layouts.save(path, tensors, metadata or None)


class Applied(NamedTuple):
    state: dict  # under Alibaba's names
    places: tuple
    hint: torch.Tensor  # [1, 24 or 49, T, h, w]
    strength: float = 1.0
    steps: range = range(1000)


def _in_diffsynth(control, config):
    converter = diffsynth("utils.state_dict_converters.minimax_h3_controlnet")
    heads = config.num_attention_heads, config.attention_head_dim
    with mock.patch.object(converter.interleave_qkv, "__defaults__", heads):
        state = converter.MiniMaxH3ControlNetStateDictConverter(control.state)
    network = diffsynth("models.minimax_h3_controlnet").MiniMaxH3ControlNet(
        control_layers=control.places,
        hidden_size=config.hidden_size,
        num_attention_heads=heads[0],
        attention_head_dim=heads[1],
        ffn_hidden_size=config.ffn_dim,
        time_embed_dim=config.time_embed_dim,
        adaln_out_features=18 * config.hidden_size,
    )
    network.load_state_dict(state)
    return network


@contextmanager
def beside(transformer, *controls):
    """Within this, diffusers' transformer adds the skips that diffsynth computes from its first hidden states."""
    dit = diffsynth("models.minimax_h3_dit")
    networks = [_in_diffsynth(control, transformer.config) for control in controls]
    rope = dit.MiniMaxH3Rope(transformer.config.rope_freq_dim)
    steps, inputs, skips = itertools.count(), {}, {}

    def compute_skips(block, arguments, named):
        hidden, time_embedding, adaln_indices, _ = (*arguments, *named.values())
        step, video, tokens = next(steps), inputs["video_indices"], hidden.shape[1]
        skips.clear()
        for control, network in zip(controls, networks, strict=True):
            if step not in control.steps:
                continue
            rows = dit.patchify_video(control.hint)
            rows = F.pad(rows, (0, 196 - rows.shape[1], len(video) - len(rows), 0))  # the conditions' rows come first
            results = network(
                hidden[0],
                rows,
                video,
                inputs["audio_indices"],
                t_emb=time_embedding,
                combined_indices=adaln_indices,
                rope_freqs=rope(inputs["position_ids"][None]),
                cu_seqlens=torch.tensor([0, tokens]),
                max_seqlen=tokens,
            )
            for place, skip in zip(control.places, results, strict=True):
                skips[place] = skips.get(place, 0) + control.strength * skip

    blocks = transformer.transformer_blocks
    with ExitStack() as hooks:
        hooks.enter_context(
            transformer.register_forward_pre_hook(lambda _, __, named: inputs.update(named), with_kwargs=True)
        )
        hooks.enter_context(blocks[0].register_forward_pre_hook(compute_skips, with_kwargs=True))
        for place, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_hook(lambda _, __, x, place=place: x + skips.get(place, 0)))
        yield


@torch.no_grad()
def hint(vae, video=None, mask=None, source=None, post_norm=False):
    """The hint by VideoX-Fun's recipe, with diffusers' VAE. The inputs are [T, H, W, C] in 0..1, at the clip's size."""
    mean, std = (torch.tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))

    def normalised(pixels):
        return (pixels - PIXEL_MEAN) / PIXEL_STD

    def encoded(pixels):
        return (vae.encode(pixels.permute(3, 0, 1, 2)[None]).latent_dist.mode() - mean) / std

    if mask is None:
        return encoded(normalised(video))
    masked = encoded(normalised(source) * (1 - mask) if post_norm else normalised(source * (1 - mask)))
    visibility = F.interpolate((1 - mask).permute(3, 0, 1, 2)[None], masked.shape[2:], mode="trilinear")
    return torch.cat([0 * masked if video is None else encoded(normalised(video)), visibility, masked], dim=1)


def true_size(blocks, time_dim=8, int8=False):
    """The dtype and shape of each tensor of a published ControlNet in ComfyUI's names, for `holes.write_hollow`."""
    tensors = {}

    def add(layer, dtype, *shape, bias=False):
        tensors[f"{layer}.weight"] = dtype, shape
        if bias:
            tensors[f"{layer}.bias"] = dtype, shape[:1]
        if dtype == "I8":
            tensors[f"{layer}.weight_scale"] = "F32", (shape[0], 1)
            tensors[f"{layer}.comfy_quant"] = "U8", (72,)

    add("control_proj_in", "F32", 5376, 196, bias=True)
    add("control_blocks.0.before_proj", "BF16", 5376, 5376, bias=True)
    matrices = {"attn.qkv_proj": (21504, 5376), "attn.out_proj": (5376, 7168)}
    matrices |= {"mlp.fc1": (28672, 5376), "mlp.fc2": (5376, 14336)}
    for block in (f"control_blocks.{index}" for index in range(blocks)):
        add(f"{block}.after_proj", "BF16", 5376, 5376, bias=True)
        add(f"{block}.adaln_proj.linear", "F32" if time_dim == 8 else "BF16", 96768, time_dim, bias=True)
        for name, shape in matrices.items():
            add(f"{block}.{name}", "I8" if int8 else "BF16", *shape)
        for name, width in {"norm1": 5376, "norm2": 5376, "attn.q_norm": 128, "attn.k_norm": 128}.items():
            add(f"{block}.{name}", "BF16", width)
    return tensors
