"""The three loaders that take the place of ComfyUI's own, with the same inputs first and in the same order."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

from comfy_api.latest import io

from ..h3_core.architecture import Part
from ..h3_core.cache.config import PRESETS, CacheConfig
from ..h3_core.checkpoint import demo
from .host.handle import Handle, engine
from .host.loader_files import DEMO_VAES, file_names, file_path, vae_file
from .host.model_files import choices, fingerprint
from .host.pooled_network import PooledNetwork
from .host.schema import CATEGORY, aliases, tell
from .load import Load
from .model import pooled_model
from .proxies import relying_on_internals

log = logging.getLogger("h3_pool")

DEFAULT = "default"
OFF = "off"
WEIGHT_DTYPES = [DEFAULT, "fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2"]
USE_STOCK_LOADER = "switch this node back to ComfyUI's own loader"
# The inputs that are Load H3's, after devices, attention and cache. Saved workflows store them by position.
ADVANCED_INPUTS = (
    "memory",
    "dtype",
    "transport",
    "ulysses",
    "ring",
    "tensor",
    "shares",
    "exchange",
    "head_chunks",
    "variant",
    "qkv_layout",
    "head_layout",
)


class UNETLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        load_inputs = {load_input.id: load_input for load_input in Load.define_schema().inputs}
        return io.Schema(
            node_id="H3PoolUNETLoader",
            display_name="Load Diffusion Model (H3 Pool)",
            category=CATEGORY,
            search_aliases=aliases("UNET loader", "diffusion model"),
            description="Takes the place of Load Diffusion Model, and runs MiniMax-H3's transformer on all the chosen "
            "devices. H3 Pool's CLIP and VAE loaders use the same devices.",
            inputs=[
                io.Combo.Input("unet_name", choices(Part.DIT), tooltip=load_inputs["model"].tooltip),
                io.Combo.Input(
                    "weight_dtype",
                    WEIGHT_DTYPES,
                    advanced=True,
                    tooltip="Kept from ComfyUI's loader. The workers always read the weights as the file stores them, "
                    "so choose an int8 or fp8 file to save memory.",
                ),
                load_inputs["devices"],
                load_inputs["attention"],
                io.Combo.Input(
                    "cache",
                    [OFF, *PRESETS],
                    default=OFF,
                    optional=True,
                    advanced=True,
                    tooltip="A preset of Cache-DiT Accelerator, which skips most of the transformer in steps that "
                    "change little. It trades fidelity for speed, and gains little with a few-step model.",
                ),
                *(load_inputs[name] for name in ADVANCED_INPUTS),
            ],
            outputs=[io.Model.Output(tooltip="For ComfyUI's own samplers, schedulers, LoRA loaders and H3 nodes.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, **others: Any) -> object:
        return fingerprint(partial(file_path, Part.DIT), unet_name)

    @classmethod
    def execute(cls, unet_name: str, weight_dtype: str = DEFAULT, cache: str = OFF, **inputs: Any) -> io.NodeOutput:
        if weight_dtype != DEFAULT:
            log.warning(
                "weight_dtype=%s has no effect: the workers read %s as it is stored, and stream from RAM what does not "
                "fit. To save memory, choose an int8 or fp8 file.",
                weight_dtype,
                unet_name,
            )
        handle = Handle.of(file_path(Part.DIT, unet_name), {}, inputs)
        if cache != OFF:
            handle = replace(handle, cache=CacheConfig.preset(cache), cache_node=cls.hidden.unique_id)
        model = pooled_model(handle)
        recipe = engine(handle).checkpoint.recipe
        if recipe.sparsity is not None:  # ComfyUI's own loader would run it dense
            tell(
                cls.hidden.unique_id,
                f"{recipe} Attention is sparse as trained, keeping {1 - recipe.sparsity:.0%}, unless Model Sparse "
                "Attention sets it.",
            )
        return io.NodeOutput(model)


class CLIPLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolCLIPLoader",
            display_name="Load CLIP (H3 Pool)",
            category=CATEGORY,
            search_aliases=aliases("CLIP loader", "text encoder", "Qwen3-VL"),
            description="Takes the place of Load CLIP, and runs MiniMax-H3's text encoder in the pool's workers.",
            inputs=[
                io.Combo.Input(
                    "clip_name",
                    [*file_names(Part.TEXT_ENCODER), demo.NAME],
                    tooltip="H3's Qwen3-VL in models/text_encoders. demo goes with the demo transformer.",
                ),
                io.Combo.Input("type", ["minimax"], tooltip="Kept from ComfyUI's loader; H3 has one type."),
                io.Combo.Input(
                    "device",
                    [DEFAULT, "cpu"],
                    default=DEFAULT,
                    optional=True,
                    advanced=True,
                    tooltip="default is the pool. cpu encodes in a worker of its own, which is much slower but leaves "
                    "the devices' memory alone.",
                ),
            ],
            outputs=[io.Clip.Output(tooltip="For ComfyUI's own H3 nodes, and for CLIP Text Encode.")],
        )

    @classmethod
    def validate_inputs(cls, type: str) -> bool:
        return True  # ComfyUI's loader also takes H3's text encoder under any type

    @classmethod
    def fingerprint_inputs(cls, clip_name: str | None = None, **others: Any) -> object:
        return fingerprint(partial(file_path, Part.TEXT_ENCODER), clip_name)

    @classmethod
    def execute(cls, clip_name: str, type: str = "minimax", device: str = DEFAULT) -> io.NodeOutput:
        network = PooledNetwork(Part.TEXT_ENCODER, file_path(Part.TEXT_ENCODER, clip_name), on_cpu=device == "cpu")
        with relying_on_internals(USE_STOCK_LOADER):
            from .proxies.clip import build_clip

            return io.NodeOutput(build_clip(network))


class VAELoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolVAELoader",
            display_name="Load VAE (H3 Pool)",
            category=CATEGORY,
            search_aliases=aliases("VAE loader", "video VAE", "audio VAE"),
            description="Takes the place of Load VAE, and runs MiniMax-H3's video or audio VAE in the pool's workers. "
            "The video's tiles are spread over all devices.",
            inputs=[
                io.Combo.Input(
                    "vae_name",
                    [*file_names(Part.VIDEO_VAE), *DEMO_VAES],
                    tooltip="H3's video VAE or audio VAE in models/vae. demo_video and demo_audio need no download.",
                )
            ],
            outputs=[io.Vae.Output(tooltip="For ComfyUI's own H3 nodes, and for its VAE encoders and decoders.")],
        )

    @classmethod
    def fingerprint_inputs(cls, vae_name: str | None = None) -> object:
        return fingerprint(partial(file_path, Part.VIDEO_VAE), vae_name)

    @classmethod
    def execute(cls, vae_name: str) -> io.NodeOutput:
        network = PooledNetwork(*vae_file(vae_name))
        with relying_on_internals(USE_STOCK_LOADER):
            from .proxies.vae import build_vae

            return io.NodeOutput(build_vae(network))


LOADERS: list[type[io.ComfyNode]] = [UNETLoader, CLIPLoader, VAELoader]
