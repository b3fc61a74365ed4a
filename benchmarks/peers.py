"""diffusers and ComfyUI's own H3 on the same weights, each set up as its own loader would.

Each builds one block and runs it as often as the network has blocks, which gives the same result and the same work.
"""

import importlib
import importlib.util
import logging
import math
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from h3_core import SparseConfig
from h3_core.architecture import DiTConfig, Part, VideoVAEConfig
from h3_core.geometry import ClipShape, Latents
from h3_core.model.conditioning import Conditioning, Modality
from h3_core.model.packing import Packing, audio_to_tokens, tokens_to_latents, video_to_tokens
from h3_core.model.video_vae.normalisation import PIXEL_MEAN, PIXEL_STD
from h3_core.weights.key_maps import NAMINGS

from .model import State

Forward = Callable[[Latents, float], Latents]  # on the host, at one sigma for both streams -> `clean − noise`
Decode = Callable[[Tensor], Tensor]  # video latents -> [T, H, W, 3] in 0..1, on the host
ROOT = Path(__file__).resolve().parents[1]
SOL_TILE = 64


def _repeat(owner: Any, name: str, count: int) -> None:
    """Replace a list of one block with a list that holds that block `count` times."""
    setattr(owner, name, torch.nn.ModuleList([getattr(owner, name)[0]] * count))


def _missing(*packages: str) -> str | None:
    return next((package for package in packages if importlib.util.find_spec(package) is None), None)


class Diffusers:
    name = "diffusers"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._package = importlib.import_module("diffusers")

    @staticmethod
    def missing() -> str | None:
        """Name what must be installed for this peer to run, if anything."""
        if package := _missing("diffusers", "accelerate"):
            return package
        has_h3 = hasattr(importlib.import_module("diffusers"), "MiniMaxH3Transformer3DModel")
        return None if has_h3 else "a diffusers that has H3"

    def _filled(self, build: Callable[[], Any], part: Part, state: State, dtype: torch.dtype, heads: int = 1) -> Any:
        """Build a network and load `state` into it. `heads` is given where q, k and v are interleaved by head."""
        naming = next(naming for naming in NAMINGS if (naming.part, naming.label) == (part, "diffusers"))
        with importlib.import_module("accelerate").init_empty_weights():
            network = build()
        in_float32 = (network._keep_in_fp32_modules or ()) if part is Part.DIT else ()
        values = {}
        for key in network.state_dict():
            name = naming.translate(key) or ""
            if match := re.fullmatch(r"(.*qkv\w*)\.(\d)(\.\w+)", name):  # diffusers keeps q, k and v apart
                layer, index, suffix = match.groups()
                tensor = state[layer + suffix].unflatten(0, (heads, 3, -1))[:, int(index)].flatten(0, 1)
            elif ".net.0." in key:  # and has SwiGLU's halves in the other order
                gate, value = state[name].chunk(2)
                tensor = torch.cat((value, gate))
            else:
                tensor = state[name]
            values[key] = tensor.to(torch.float32 if key.partition(".")[0] in in_float32 else dtype)
        network.load_state_dict(values, assign=True)
        return network.to(self._device).eval()

    def transformer(self, config: DiTConfig, state: State, dtype: torch.dtype, prompt: Conditioning) -> Forward:
        sizes = {"num_layers": 1, "num_refiner_layers": 1}
        network = self._filled(lambda: self._package.MiniMaxH3Transformer3DModel(**sizes), Part.DIT, state, dtype)
        _repeat(network, "transformer_blocks", config.blocks)
        layouts: dict[ClipShape, dict[str, Tensor]] = {}

        def forward(x: Latents, sigma: float) -> Latents:
            if (shape := ClipShape.of(x)) not in layouts:
                layouts[shape] = {name: value.to(self._device) for name, value in _layout(prompt, shape).items()}
            streams = (rows[None].to(self._device) for rows in (video_to_tokens(x.video), audio_to_tokens(x.audio)))
            time = torch.tensor([1 - sigma], device=self._device)
            video, audio = network(*streams, timestep=time, **layouts[shape], return_dict=False)
            if video.is_meta:  # the count of memory needs no result
                return x
            return tokens_to_latents(video[0].float().cpu(), audio[0].float().cpu(), shape)

        return forward

    def decoder(self, config: VideoVAEConfig, state: State, dtype: torch.dtype) -> Decode:
        sizes = {"block_out_channels": config.widths, "decoder_num_layers": 1}
        heads = config.decoder_width // config.head_dim
        vae = self._filled(lambda: self._package.AutoencoderKLMiniMaxH3(**sizes), Part.VIDEO_VAE, state, dtype, heads)
        _repeat(vae.decoder, "transformer_blocks", config.decoder_blocks)
        mean, std = (torch.tensor(values, device=self._device) for values in (PIXEL_MEAN, PIXEL_STD))

        def decode(latents: Tensor) -> Tensor:
            pixels = vae.decode(latents.to(self._device), return_dict=False)[0][0].permute(1, 2, 3, 0)
            return (pixels.float() * std + mean).clamp(0, 1).cpu()

        return decode


def _layout(prompt: Conditioning, shape: ClipShape) -> dict[str, Tensor]:
    """Return the arguments with which diffusers' transformer is told about the packed sequence."""
    packing = Packing(prompt, shape)
    streams = {"text": packing.text, "audio": packing.audio, "video": packing.video}
    return {f"{name}_indices": torch.arange(span.start, span.stop) for name, span in streams.items()} | {
        "encoder_hidden_states": prompt.text[None],
        "timestep_indices": torch.zeros(len(packing), dtype=torch.long),
        "token_tags": torch.tensor([Modality[name.upper()] for name, span in streams.items() for _ in span]),
        "position_ids": packing.positions.float(),
    }


def _comfyui_folder() -> Path | None:
    places = os.environ.get("COMFYUI_PATH", ROOT), ROOT.parent.parent, ROOT / ".cache" / "ComfyUI"
    return next((Path(place) for place in places if Path(place, "comfyui_version.py").is_file()), None)


class ComfyUI:
    name = "ComfyUI"

    def __init__(self, device: torch.device) -> None:
        sys.path.append(str(_comfyui_folder()))
        flags = importlib.import_module("comfy.cli_args").args
        flags.cpu = device.type == "cpu"
        flags.use_pytorch_cross_attention = True  # its default on a GPU
        logging.getLogger().setLevel(logging.ERROR)
        self._device = device

    @staticmethod
    def missing() -> str | None:
        """Name what must be installed for this peer to run, if anything."""
        return "ComfyUI" if _comfyui_folder() is None else _missing("accelerate", "av", "comfy_kitchen", "torchsde")

    def transformer(
        self,
        config: DiTConfig,
        state: State,
        dtype: torch.dtype,
        prompt: Conditioning,
        int8_attention: bool = False,
        sparse: SparseConfig | None = None,
    ) -> Forward:
        first_block_only = {name: x for name, x in state.items() if not re.match(r"blocks\.[1-9]", name)}
        load = importlib.import_module("comfy.sd").load_diffusion_model_state_dict
        patcher = load(first_block_only, {"dtype": dtype})
        importlib.import_module("comfy.model_management").load_models_gpu([patcher], force_full_load=True)
        precision = patcher.model.get_dtype_inference()
        _repeat(patcher.model.diffusion_model, "blocks", config.blocks)
        text = patcher.model.diffusion_model.preprocess_text_embeds(prompt.text[None].to(self._device, precision))

        def forward(x: Latents, sigma: float) -> Latents:
            options: dict[str, Any] = {"minimax_h3_sigma_shift_video": 1.0, "minimax_h3_sigma_shift_audio": 1.0}
            packing = Packing(prompt, ClipShape.of(x))
            if sparse is not None and len(packing) >= sparse.min_tokens:
                options["optimized_attention_override"] = partial(_sol_attention, sparse, packing)
            elif int8_attention:
                options["optimized_attention_override"] = _int8_attention
            streams = [stream.to(self._device, precision) for stream in x]
            timestep = torch.tensor([1000 * sigma], device=self._device)
            # ComfyUI unloads a model once its patcher is gone, so this function must refer to the patcher.
            result = patcher.model.diffusion_model(streams, timestep, text, transformer_options=options)
            return Latents(*(-stream.float().cpu() for stream in result))

        return forward

    def decoder(self, config: VideoVAEConfig, state: State, dtype: torch.dtype) -> Decode:
        module = importlib.import_module("comfy.ldm.minimax.vae")
        with importlib.import_module("accelerate").init_empty_weights():
            vae = module.MiniMaxH3VideoVAE()
        vae.decoder = module.ViT3DDecoder(num_layers=1)
        vae.encoder = vae.quant_conv = None
        vae.load_state_dict({name: state[name] for name in vae.state_dict() if name in state}, False, assign=True)
        _repeat(vae.to(self._device, dtype).decoder, "transformer_blocks", config.decoder_blocks)
        return lambda latents: (vae.decode(latents.to(self._device, dtype))[0].permute(1, 2, 3, 0).cpu() + 1) / 2


# These two give comfy-kitchen's kernels to ComfyUI through its attention hook, so they also serve a ComfyUI that is
# older than its nodes for them. Each takes [1, heads, tokens, D] and returns [1, tokens, heads × D].


def _int8_attention(default: object, q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any) -> Tensor:
    attended: Tensor = importlib.import_module("comfy_kitchen").int8_attention(q, k, v)
    return attended.transpose(1, 2).flatten(2)


def _sol_attention(
    config: SparseConfig,
    packing: Packing,
    default: object,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *arguments: Any,
    **options: Any,
) -> Tensor:
    """Attend as ComfyUI's defaults do: every query sees all keys before the video, and the audio's see all keys."""
    tiles_before_video = math.ceil(packing.video.start / SOL_TILE)
    attended: Tensor = importlib.import_module("comfy_kitchen").sol_attn(
        *(x.transpose(1, 2).bfloat16() for x in (q, k, v)),
        tau=config.tau,
        sink_blocks=[0, tiles_before_video],
        sink_q=[packing.audio.start // SOL_TILE, tiles_before_video],
        token_aug=config.extra_tokens,
    )
    return attended.flatten(2).to(q.dtype)


Peer = Diffusers | ComfyUI
PEERS: tuple[type[Peer], ...] = (Diffusers, ComfyUI)
