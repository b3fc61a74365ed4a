"""Opens the user's LoRAs against a checkpoint, and reads the sampling settings that distilled ones come with."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..architecture import Part
from ..errors import H3Error, PathLike, as_path, finite_number, one_of, positive_number
from ..sampling.distillation import DistillSpec, PDDHeads
from ..sampling.schedule import falls
from ..weights.json_config import size
from ..weights.lora.adapter import Adapter, LoraAddress, open_adapter
from ..weights.lora.names import listed
from ..weights.qkv_order import QKV_LAYOUTS
from .audit import patchable_tensors
from .checkpoint import Checkpoint
from .fasth3 import PDD_HEADS_PER_STEP, pdd_spec, preview_spec
from .time_basis import TIME_BASIS_REMEDY, find_time_basis
from .turbo import turbo_spec


@dataclass(frozen=True)
class Lora:
    """A LoRA, LoKr, LoHa or DoRA file for the transformer.

    `alpha` replaces the alpha that the file declares. `qkv_layout`, "stacked" or "interleaved", replaces the order that
    it implies for the rows of q, k and v.
    """

    path: PathLike
    strength: float = 1.0
    alpha: float | None = None
    qkv_layout: str = "auto"


def open_loras(loras: Iterable[Lora] | None, checkpoint: Checkpoint) -> tuple[Adapter, ...]:
    """Check the LoRAs against the checkpoint's transformer, and return those that are switched on.

    A LoRA at strength 0 is checked like the others. It is then left out, so its sampling settings do not apply either.
    """
    if loras is None:
        return ()
    given = list(loras) if isinstance(loras, Iterable) else [loras]
    if not all(isinstance(lora, Lora) for lora in given):
        raise H3Error("loras must be a list of Lora, like [Lora(path, strength=1.0)].")
    adapters = [_open_lora(lora, checkpoint) for lora in given]
    return tuple(adapter for adapter in adapters if adapter.address.strength != 0)


def _open_lora(lora: Lora, checkpoint: Checkpoint) -> Adapter:
    path = as_path("A LoRA's path", lora.path)
    strength = finite_number("A LoRA's strength", lora.strength)
    alpha = None if lora.alpha is None else positive_number("A LoRA's alpha", lora.alpha)
    qkv_layout = one_of("A LoRA's qkv_layout", lora.qkv_layout, QKV_LAYOUTS)
    address = LoraAddress(str(path), strength, alpha, checkpoint.variant, qkv_layout=qkv_layout)
    shapes = patchable_tensors(checkpoint.dit)
    adapter = open_adapter(path, address, checkpoint.dit, shapes)
    if adapter.too_wide:
        width = max(layer.inputs for layer in adapter.too_wide.values())
        basis = find_time_basis(checkpoint.components[Part.DIT], path, width)
        if basis is not None:
            adapter = open_adapter(path, replace(address, time_basis=basis), checkpoint.dit, shapes)
    if not (adapter.changes or adapter.pdd_heads):
        raise H3Error(
            f"{path} does not fit this transformer at {listed(sorted(adapter.too_wide))}. It changes only AdaLN, and "
            f"this pruned file has no adaln_basis to convert that with. {TIME_BASIS_REMEDY}"
        )
    if adapter.has_vsa_gates and not checkpoint.dit.has_vsa_gates and not recipe_of(adapter).sparse:
        raise H3Error(f"{path} has gates for sparse attention, but is no FastH3 release. Use FastVideo's own file.")
    return adapter


def notices(adapter: Adapter, variant: str) -> list[str]:
    """List the warnings that the user should see about applying this LoRA to a transformer of this variant."""
    warnings = [f"{adapter.name} {guess}" for guess in adapter.guesses]
    if adapter.unmatched:
        warnings.append(
            f"{adapter.name} applies only in part. This transformer has no place for {listed(adapter.unmatched, 8)}."
        )
    if adapter.too_wide:
        warnings.append(
            f"{adapter.name} was trained on an unpruned transformer, and this one is pruned. As in ComfyUI, it applies "
            f"without its AdaLN layers ({listed(sorted(adapter.too_wide), 2)}). {TIME_BASIS_REMEDY}"
        )
    if adapter.made_for not in (None, variant):
        warnings.append(f"{adapter.name} was made for the {adapter.made_for} transformer, and this one is {variant}.")
    return warnings


def recipe_of(adapter: Adapter) -> DistillSpec:
    """Return the sampling settings that a LoRA was distilled for. For an ordinary LoRA they are all unset."""
    metadata = adapter.metadata.values
    if carried := adapter.pdd_heads:
        settings = adapter.metadata.settings
        settings.require(str(carried.count), "pdd_num_steps")
        heads_per_step = settings.get(lambda text: size(int(text)), PDD_HEADS_PER_STEP, "pdd_block_size")
        edges = (*range(0, carried.count, heads_per_step), carried.count)
        return pdd_spec(adapter.name, PDDHeads(edges, offsets=carried.offsets))
    if metadata.get("format") == "fastvideo-lora-v2" and "fasth3" in metadata.get("finetuned_model", "").lower():
        return preview_spec(adapter.name, sparse=adapter.has_vsa_gates)
    if "base_schedule" in metadata:
        return DistillSpec(adapter.name, base_sigmas=_parse_base_schedule(adapter))
    return turbo_spec(adapter.name, metadata)


def _parse_base_schedule(adapter: Adapter) -> tuple[float, ...]:
    """Parse the unshifted sigmas in a LoRA's metadata, which are written like `[1.0, 0.5, 0.0]`."""
    text = adapter.metadata.values["base_schedule"]
    try:
        base_sigmas = tuple(float(sigma) for sigma in text.strip("[] ").split(","))
    except ValueError:
        base_sigmas = ()  # refused below
    if len(base_sigmas) < 2 or base_sigmas[-1] != 0 or not falls(base_sigmas):
        raise H3Error(f"{adapter.address.path} has an unusable base_schedule: {text!r:.80}. Use another export.")
    return base_sigmas
