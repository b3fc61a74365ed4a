"""The node H3 Sparse Attention, which adds a SparseConfig to a model."""

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ..h3_core.attention.sparse.config import MAX_EXTRA_TOKENS, METHODS, SINKS, TILE, SparseConfig
from ..h3_core.errors import H3Error
from .host.handle import Handle
from .host.schema import CATEGORY, H3Socket, aliases, h3_input

DEFAULTS = SparseConfig()


def _number(name: str, least: float, most: float, step: float, tooltip: str) -> io.Input:
    default = vars(DEFAULTS)[name]
    return io.Float.Input(
        name, default=default, min=least, max=most, step=step, round=0.001, optional=True, tooltip=tooltip
    )


def _count(name: str, most: int, step: int, tooltip: str) -> io.Input:
    default = vars(DEFAULTS)[name]
    return io.Int.Input(
        name, default=default, min=0, max=most, step=step, optional=True, advanced=True, tooltip=tooltip
    )


class SparseAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3PoolSparse",
            display_name="H3 Sparse Attention",
            category=CATEGORY,
            search_aliases=aliases("sparse attention", "speed up"),
            description="Attends exactly to only the parts of the clip that matter most. It trades fidelity for "
            "speed, and gains most on long clips. The settings mean what they do on Model Sparse Attention.",
            inputs=[
                h3_input(),
                io.Combo.Input(
                    "method",
                    list(METHODS),
                    default=DEFAULTS.method,
                    optional=True,
                    tooltip="sol suits any weights. sla is for LoRAs that were trained with it, vsa for FastH3, and "
                    "rainfusion for Ascend.",
                ),
                _number(
                    "tau", 0.0, 4.0, 0.05, "For sol. Higher is sparser: 1 keeps about 16% of the tiles, 1.5 about 7%."
                ),
                _number("keep", 0.005, 0.95, 0.005, "For the other methods: the share of the tiles that is kept."),
                _number("start", 0.0, 1.0, 0.01, "The share of the schedule after which attention turns sparse."),
                _number("end", 0.0, 1.0, 0.01, "The share of the schedule after which it turns dense again."),
                io.String.Input(
                    "dense_blocks",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="Transformer blocks that stay dense, like 0, 1, 47-49.",
                ),
                _count("min_tokens", 2**20, 512, "A shorter sequence stays dense."),
                _count(
                    "extra_tokens",
                    MAX_EXTRA_TOKENS,
                    TILE,
                    "For sol and sla: single high-scoring tokens that each tile also attends to. Only comfy-kitchen's "
                    "kernel has them.",
                ),
                io.Combo.Input(
                    "sinks",
                    list(SINKS),
                    default=DEFAULTS.sinks,
                    optional=True,
                    advanced=True,
                    tooltip="For sol and sla. With exact_kv, everything attends exactly to text, sound and references. "
                    "With exact_kv_and_rows, the sound also attends exactly to everything.",
                ),
            ],
            outputs=[H3Socket.Output("h3", tooltip="For Parallel Sampler, or for Use H3 as MODEL.")],
        )

    @classmethod
    def execute(cls, h3: Handle, **settings: Any) -> io.NodeOutput:
        if h3.sparse is not None:
            raise H3Error("This model already has an H3 Sparse Attention node, and two cannot be stacked. Remove one.")
        return io.NodeOutput(replace(h3, sparse=SparseConfig(**settings)))
