"""One run's sampling settings: the user's, checked against and filled in from what the model was trained for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ..attention.sparse.vsa_tiles import TILE_SHAPES, Sparsity
from ..cache.config import CacheConfig
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.loras import Lora, notices, open_loras, recipe_of
from ..errors import H3Error, finite_number, one_of, whole_number
from ..model.conditioning import Conditioning
from ..sampling import samplers
from ..sampling.distillation import KEYFRAMES, REFERENCES, TEXT, DistillSpec, governing, schedule_for
from ..sampling.noise import MAX_SEED
from ..sampling.schedule import Schedule
from ..weights.lora.adapter import Adapter
from .execution import SPARSE, ExecutionConfig

UNTRAINED = Sparsity(64, 0.9)  # for a model that was trained dense


@dataclass(frozen=True)
class SamplingParams:
    """As the user gave it."""

    seed: int = 0
    steps: int | None = None
    sampler: str | None = None
    video_shift: float | None = None
    audio_shift: float | None = None
    sigmas: Iterable[float] | None = None
    vsa_sparsity: float | None = None
    vsa_ref_keep_rate: float | None = None
    vsa_tile_size: int | None = None
    loras: Iterable[Lora] | None = None
    cache: CacheConfig | None = None
    denoise: float | None = None
    external_sampler: bool = (
        False  # another program steps, on `sigmas` that need not fall, by the sampler that it names
    )


@dataclass(frozen=True)
class ResolvedParams:
    """Checked, and with every default filled in."""

    checkpoint: Checkpoint
    recipe: DistillSpec
    schedule: Schedule
    sampler: str
    seed: int
    loras: tuple[Adapter, ...]
    cache: CacheConfig | None
    sparsity: Sparsity | None
    notices: tuple[str, ...]

    @property
    def working_cache(self) -> CacheConfig | None:
        """None also for one that could never reuse a step, which then costs nothing."""
        cache = self.cache
        return cache if cache and cache.most_saved(self.schedule.steps, self.checkpoint.dit.blocks) else None

    def warnings(self, conditioning: Conditioning) -> list[str]:
        found, variant = list(self.notices), self.checkpoint.variant
        task = REFERENCES if conditioning.references else KEYFRAMES if conditioning.anchors else TEXT
        if self.recipe.task not in (None, task):
            found.append(f"{self.recipe.source} was distilled for {self.recipe.task}, and this run has {task}.")
        elif (task, variant) in ((KEYFRAMES, "ref2va"), (REFERENCES, "fl2va")):
            other = "FL2VA" if task == KEYFRAMES else "Ref2VA"
            found.append(f"{task.capitalize()} are what {other} was trained for, and this transformer is {variant}.")
        return found


def resolve_params(
    request: SamplingParams, checkpoint: Checkpoint, execution: ExecutionConfig, devices: int
) -> ResolvedParams:
    adapters, blocks, cache = open_loras(request.loras, checkpoint), checkpoint.dit.blocks, request.cache
    brought = [recipe_of(adapter) for adapter in adapters]
    recipe = governing(checkpoint.recipe, brought)
    if request.external_sampler:
        schedule = _external_schedule(request, recipe, brought)
    else:
        shifts = request.video_shift, request.audio_shift
        schedule = schedule_for(recipe, brought, request.steps, request.sigmas, *shifts, request.denoise)
    found = [notice for adapter in adapters for notice in notices(adapter, checkpoint.variant)]
    found += [
        f"{own.source} does not get its own steps, because {recipe.source} has a fixed schedule."
        for own in brought
        if recipe.fixed and own.base_sigmas and own is not recipe
    ]

    sampler = samplers.DEFAULT_SAMPLER if request.sampler is None else request.sampler
    if not request.external_sampler:
        one_of("sampler", sampler, samplers.SAMPLERS)
    if sampler != "euler" and recipe.heads:
        raise H3Error(
            f"sampler is {sampler}, but the PDD heads of {recipe.source} are exact only under Euler. Use euler, or "
            "leave sampler unset (auto on the node)."
        )
    if not isinstance(cache, CacheConfig | None):
        raise H3Error(f'cache is {cache!r:.60}. Give a CacheConfig, like CacheConfig.preset("balanced").')
    if cache:
        cache = cache.fitted(schedule.steps, blocks)
        found += cache.notices(schedule.steps, blocks)
    if sparsity := _sparsity(request, recipe, execution.attention == SPARSE, found):
        execution.check_sparse(devices, checkpoint.dit, recipe.source if recipe.sparse else "vsa_sparsity")
    seed = whole_number("seed", request.seed, 0, MAX_SEED)
    return ResolvedParams(checkpoint, recipe, schedule, sampler, seed, adapters, cache, sparsity, tuple(found))


def _external_schedule(request: SamplingParams, recipe: DistillSpec, brought: Sequence[DistillSpec]) -> Schedule:
    """The schedule of another program's sampler. Before it has given its sigmas, only the shifts mean anything."""
    sigmas = None if request.sigmas is None else tuple(request.sigmas)
    shifts = request.video_shift, request.audio_shift
    by_shifts = {(lora.video_shift, lora.audio_shift): lora.source for lora in brought if lora.video_shift}
    if len(by_shifts) > 1 and None in shifts and not recipe.fixed:
        raise H3Error(
            f"{' and '.join(by_shifts.values())} were trained for different shifts. Use only one of them, or load them "
            "with ComfyUI's own LoRA loader, which leaves the shifts to you."
        )
    schedule = schedule_for(recipe, brought, None, sigmas if recipe.fixed else (1, 0), *shifts)
    return schedule if sigmas is None else replace(schedule, sigmas=sigmas, top=1.0)


def _sparsity(request: SamplingParams, recipe: DistillSpec, by_name: bool, found: list[str]) -> Sparsity | None:
    """Adds to the notices `found`."""
    sparsity, keep, tile = request.vsa_sparsity, request.vsa_ref_keep_rate, request.vsa_tile_size
    if sparsity is not None and not 0 <= finite_number("vsa_sparsity", sparsity) < 1:
        raise H3Error(f"vsa_sparsity is {sparsity}. Give a number from 0 to below 1.")
    if keep is not None and recipe.ref_keep_rate is None:
        raise H3Error(f"vsa_ref_keep_rate is for FastH3's PDD checkpoint, and {recipe.source} is not it. Unset it.")
    if keep is not None and not 0 < finite_number("vsa_ref_keep_rate", keep) < 1:
        raise H3Error(f"vsa_ref_keep_rate is {keep}. Give a number between 0 and 1.")
    if tile is not None and whole_number("vsa_tile_size", tile, 64, 256) not in TILE_SHAPES:
        raise H3Error(f"vsa_tile_size is {tile}. Choose 64, 128 or 256.")
    if recipe.tile and tile not in (None, recipe.tile):
        raise H3Error(f"vsa_tile_size is {tile}, but {recipe.source} was trained with {recipe.tile}. Leave it unset.")
    if not recipe.sparse:
        if sparsity is None and tile is None and not by_name:
            return None
        found.append(f"{recipe.source} was trained with dense attention, so sparse attention will cost quality.")
    elif sparsity is None and recipe.sparsity is None:
        instead = (
            "use Parallel Sampler" if request.external_sampler else "set vsa_sparsity, steps and the shifts yourself"
        )
        raise H3Error(
            f"{recipe.source} was trained with sparse attention, but does not record how. Restore its published name "
            f"or its fastvideo_inference.json, or {instead}."
        )
    trained = {"vsa_sparsity": recipe.sparsity, "vsa_ref_keep_rate": recipe.ref_keep_rate}
    for (name, value), given in zip(trained.items(), (sparsity, keep), strict=True):
        if value is not None and given not in (None, value):
            found.append(f"{name} is {given}, and {recipe.source} was trained with {value}.")
    sparsity = next(value for value in (sparsity, recipe.sparsity, UNTRAINED.sparsity) if value is not None)
    return Sparsity(
        int(tile or recipe.tile or UNTRAINED.tile), float(sparsity), float(keep) if keep else recipe.ref_keep_rate
    )
