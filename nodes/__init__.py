"""Thin ComfyUI adapters over `h3_core`. Saved workflows store widgets by position: only ever append inputs."""

from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from .cache import CacheDiT
from .continuation import ContinueClip
from .control import ControlNet
from .decode import Decode
from .encode import Encode
from .film import Film
from .host.demo_graph import fit_to_demo
from .host.routes import add_routes
from .host.warnings import show_warnings_on_nodes
from .join import JoinClips
from .keyframe import KeyframeCondition
from .latents import LoadLatents, SaveLatents
from .load import Load
from .loaders import LOADERS
from .lora import H3Lora
from .model import UseAsModel
from .reference import ReferenceCondition
from .sampler import ParallelSampler
from .sparse import SparseAttention
from .text_encode import TextEncode
from .upscale import Upscale


class H3PoolExtension(ComfyExtension):
    async def on_load(self) -> None:
        add_routes(PromptServer.instance.routes)
        PromptServer.instance.add_on_prompt_handler(fit_to_demo)
        show_warnings_on_nodes()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            Load,
            KeyframeCondition,
            ReferenceCondition,
            TextEncode,
            H3Lora,
            CacheDiT,
            SparseAttention,
            ControlNet,
            ParallelSampler,
            Decode,
            UseAsModel,
            Encode,
            ContinueClip,
            JoinClips,
            Film,
            Upscale,
            SaveLatents,
            LoadLatents,
            *LOADERS,
        ]
