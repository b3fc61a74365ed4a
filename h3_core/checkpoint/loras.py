"""LoRAs as the caller names them: checked against the model, with the settings that the distilled ones bring."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import H3Error, finite_number, positive_number
from ..sampling.distillation import DistillSpec, PDDHeads
from ..sampling.schedule import falls
from ..weights.json_config import Settings, size
from ..weights.lora.adapter import TURBO_NAME, Adapter, LoraAddress, listed, open_adapter
from .audit import patchable_tensors
from .checkpoint import Checkpoint, PathLike, as_path
from .fasth3 import pdd, preview


@dataclass(frozen=True)
class Lora:
    """A LoRA file for the transformer. `alpha` replaces the file's own."""

    path: PathLike
    strength: float = 1.0
    alpha: float | None = None


def open_loras(loras: Iterable[Lora] | None, checkpoint: Checkpoint) -> tuple[Adapter, ...]:
    """One at strength 0 is checked like the others, and then left out with its settings."""
    given = [] if loras is None else list(loras) if isinstance(loras, Iterable) else [loras]
    if not all(isinstance(lora, Lora) for lora in given):
        raise H3Error("loras must be a list of Lora, like [Lora(path, strength=1.0)].")
    return tuple(adapter for lora in given if (adapter := _open(lora, checkpoint)).address.strength)


def _open(lora: Lora, checkpoint: Checkpoint) -> Adapter:
    path, strength = as_path("A LoRA's path", lora.path), finite_number("A LoRA's strength", lora.strength)
    alpha = None if lora.alpha is None else positive_number("A LoRA's alpha", lora.alpha)
    address = LoraAddress(str(path), strength, alpha, checkpoint.variant)
    adapter = open_adapter(path, address, checkpoint.dit, patchable_tensors(checkpoint.dit))
    if adapter.gates and not checkpoint.dit.gated and not recipe_of(adapter).sparse:
        raise H3Error(f"{path} has gates for sparse attention, but is no FastH3 release. Use FastVideo's own file.")
    return adapter


def notices(adapter: Adapter, variant: str) -> list[str]:
    found = []
    if adapter.left_out:
        found.append(
            f"{adapter.name} applies only in part. This transformer has no place for {listed(adapter.left_out, 8)}."
        )
    if adapter.made_for not in (None, variant):
        found.append(f"{adapter.name} was made for the {adapter.made_for} transformer, and this one is {variant}.")
    return found


def recipe_of(adapter: Adapter) -> DistillSpec:
    metadata = adapter.metadata
    if heads := adapter.heads:
        stated = Settings([(f"The metadata of {adapter.address.path}", metadata)])
        stated.require(str(heads.count), "pdd_num_steps")
        block = stated.get(lambda text: size(int(text)), 4, "pdd_block_size")
        return pdd(adapter.name, PDDHeads((*range(0, heads.count, block), heads.count), offsets=heads.offsets))
    if metadata.get("format") == "fastvideo-lora-v2" and "fasth3" in metadata.get("finetuned_model", "").lower():
        return preview(adapter.name, adapter.gates)
    if (text := metadata.get("base_schedule")) is not None:
        try:
            base_sigmas = tuple(float(rung) for rung in text.strip("[] ").split(","))
        except ValueError:
            base_sigmas = ()
        if len(base_sigmas) < 2 or base_sigmas[-1] or not falls(base_sigmas):
            raise H3Error(f"{adapter.address.path} has an unusable base_schedule: {text!r:.80}. Download it again.")
        return DistillSpec(adapter.name, base_sigmas=base_sigmas)
    if turbo := TURBO_NAME.search(adapter.name):
        steps, video_shift = int(turbo["steps"]), 6.0 if "768p" in turbo["rest"].lower() else 12.0
        return DistillSpec(adapter.name, tuple(1 - index / steps for index in range(steps + 1)), video_shift, 3.0)
    return DistillSpec(adapter.name)
