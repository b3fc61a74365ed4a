"""diffusers and ComfyUI's own H3 on the same weights, each set up as its own loader would.

Each builds one block and runs it as often as the network has blocks, which gives the same result and the same work.
"""

import importlib
import importlib.util
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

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


def _repeat(owner: Any, name: str, count: int) -> None:
    setattr(owner, name, torch.nn.ModuleList([getattr(owner, name)[0]] * count))


class Diffusers:
    name = "diffusers"

    def __init__(self, device: torch.device) -> None:
        self._device, self._package = device, importlib.import_module("diffusers")

    @staticmethod
    def present() -> bool:
        return importlib.util.find_spec("diffusers") is not None

    def _filled(self, build: Callable[[], Any], part: Part, state: State, dtype: torch.dtype, heads: int = 0) -> Any:
        """`heads` is given where q, k and v are stored interleaved."""
        naming = next(own for own in NAMINGS if (own.part, own.label) == (part, "diffusers"))
        with importlib.import_module("accelerate").init_empty_weights():
            network = build()
        exact, values = (network._keep_in_fp32_modules or ()) if part is Part.DIT else (), {}
        for key in network.state_dict():
            name = naming.translate(key) or ""
            if match := re.fullmatch(r"(.*qkv\w*)\.(\d)(\.\w+)", name):
                x = state[match[1] + match[3]].unflatten(0, (heads or 1, 3, -1))[:, int(match[2])].flatten(0, 1)
            else:
                x = torch.cat(state[name].chunk(2)[::-1]) if ".net.0." in key else state[name]
            values[key] = x.to(torch.float32 if key.partition(".")[0] in exact else dtype)
        network.load_state_dict(values, assign=True)
        return network.to(self._device).eval()

    def transformer(self, config: DiTConfig, state: State, dtype: torch.dtype, given: Conditioning) -> Forward:
        sizes = {"num_layers": 1, "num_refiner_layers": 1}
        network = self._filled(lambda: self._package.MiniMaxH3Transformer3DModel(**sizes), Part.DIT, state, dtype)
        _repeat(network, "transformer_blocks", config.blocks)
        layouts: dict[ClipShape, dict[str, Tensor]] = {}

        def forward(x: Latents, sigma: float) -> Latents:
            if (shape := ClipShape.of(x)) not in layouts:
                layouts[shape] = {name: own.to(self._device) for name, own in _layout(given, shape).items()}
            streams = (rows[None].to(self._device) for rows in (video_to_tokens(x.video), audio_to_tokens(x.audio)))
            time = torch.tensor([1 - sigma], device=self._device)
            video, audio = network(*streams, timestep=time, **layouts[shape], return_dict=False)
            if video.is_meta:
                return x
            return tokens_to_latents(video[0].float().cpu(), audio[0].float().cpu(), shape)

        return forward

    def decoder(self, config: VideoVAEConfig, state: State, dtype: torch.dtype) -> Decode:
        sizes = {"block_out_channels": config.widths, "decoder_num_layers": 1}
        heads = config.decoder_width // config.head_dim
        vae = self._filled(lambda: self._package.AutoencoderKLMiniMaxH3(**sizes), Part.VIDEO_VAE, state, dtype, heads)
        _repeat(vae.decoder, "transformer_blocks", config.decoder_blocks)
        mean, std = (torch.tensor(own, device=self._device) for own in (PIXEL_MEAN, PIXEL_STD))

        def decode(latents: Tensor) -> Tensor:
            pixels = vae.decode(latents.to(self._device), return_dict=False)[0][0].permute(1, 2, 3, 0)
            return (pixels.float() * std + mean).clamp(0, 1).cpu()

        return decode


def _layout(given: Conditioning, shape: ClipShape) -> dict[str, Tensor]:
    packing = Packing(given, shape)
    streams = {"text": packing.text, "audio": packing.audio, "video": packing.video}
    return {f"{name}_indices": torch.arange(own.start, own.stop) for name, own in streams.items()} | {
        "encoder_hidden_states": given.text[None],
        "timestep_indices": torch.zeros(len(packing), dtype=torch.long),
        "token_tags": torch.tensor([Modality[name.upper()] for name, own in streams.items() for _ in own]),
        "position_ids": packing.positions.float(),
    }


def _comfyui_folder() -> Path | None:
    places = os.environ.get("COMFYUI_PATH", ROOT), ROOT.parent.parent, ROOT / ".cache" / "ComfyUI"
    return next((Path(place) for place in places if Path(place, "comfyui_version.py").is_file()), None)


class ComfyUI:
    name = "ComfyUI"

    def __init__(self, device: torch.device) -> None:
        sys.path.append(str(_comfyui_folder()))
        importlib.import_module("comfy.cli_args").args.cpu = device.type == "cpu"
        importlib.import_module("comfy.cli_args").args.use_pytorch_cross_attention = True  # its default on a GPU
        logging.getLogger().setLevel(logging.ERROR)
        self._device = device

    @staticmethod
    def present() -> bool:
        return _comfyui_folder() is not None

    def transformer(self, config: DiTConfig, state: State, dtype: torch.dtype, given: Conditioning) -> Forward:
        first = {name: x for name, x in state.items() if not re.match(r"blocks\.[1-9]", name)}
        patcher = importlib.import_module("comfy.sd").load_diffusion_model_state_dict(first, {"dtype": dtype})
        importlib.import_module("comfy.model_management").load_models_gpu([patcher], force_full_load=True)
        network, precision = patcher.model.diffusion_model, patcher.model.get_dtype_inference()
        _repeat(network, "blocks", config.blocks)
        text = network.preprocess_text_embeds(given.text[None].to(self._device, precision))
        options = {"minimax_h3_sigma_shift_video": 1.0, "minimax_h3_sigma_shift_audio": 1.0}

        def forward(x: Latents, sigma: float) -> Latents:
            streams, time = [own.to(self._device, precision) for own in x], torch.tensor([1000 * sigma])
            result = patcher.model.diffusion_model(streams, time.to(self._device), text, transformer_options=options)
            return Latents(*(-own.float().cpu() for own in result))

        return forward

    def decoder(self, config: VideoVAEConfig, state: State, dtype: torch.dtype) -> Decode:
        module = importlib.import_module("comfy.ldm.minimax.vae")
        with importlib.import_module("accelerate").init_empty_weights():
            vae = module.MiniMaxH3VideoVAE()
        vae.decoder, vae.encoder, vae.quant_conv = module.ViT3DDecoder(num_layers=1), None, None
        vae.load_state_dict({name: state[name] for name in vae.state_dict() if name in state}, False, assign=True)
        _repeat(vae.to(self._device, dtype).decoder, "transformer_blocks", config.decoder_blocks)
        return lambda latents: (vae.decode(latents.to(self._device, dtype))[0].permute(1, 2, 3, 0).cpu() + 1) / 2


PEERS: tuple[type[Diffusers | ComfyUI], ...] = (Diffusers, ComfyUI)
