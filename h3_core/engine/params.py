"""One run's sampling settings: the user's, checked against and filled in from what the model was trained for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from ..architecture import Part
from ..attention.config import AttentionConfig
from ..attention.pattern import DENSE, Pattern, Segment
from ..attention.sparse.config import SparseConfig
from ..attention.sparse.vsa import VSA, FastVSA
from ..attention.sparse.vsa_tiles import TILE_SHAPES
from ..cache.config import CacheConfig
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.loras import Lora, notices, open_loras, recipe_of
from ..errors import H3Error, finite_number, one_of, whole_number
from ..inputs.control import Control, EncodedControl
from ..model.conditioning import Conditioning
from ..runtime.devices import Vendor
from ..sampling import samplers
from ..sampling.distillation import KEYFRAMES, REFERENCES, TEXT, DistillSpec, governing, schedule_for, unknown_steps
from ..sampling.noise import MAX_SEED
from ..sampling.pdd_grouping import regrouped
from ..sampling.schedule import Schedule
from ..weights.file_watch import files_of
from ..weights.lora.adapter import Adapter
from .attention_params import fast_pattern, requested_pattern
from .controls import ResolvedControl, control_notices, open_controls
from .execution import FAST, SPARSE, ExecutionConfig
from .external_schedule import external_schedule
from .workload import RunSummary

PLANNED_MASK_TIMES = 256  # beyond that many, a soft mask's modulation is computed step by step
UNTRAINED = VSA(64, 0.9)  # for a model that was trained dense


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A run's settings as the user gave them."""

    seed: int = 0
    steps: int | None = None
    sampler: str | None = None
    video_shift: float | None = None
    audio_shift: float | None = None
    sigmas: Iterable[float] | None = None
    vsa_sparsity: float | None = None
    vsa_ref_keep_rate: float | None = None
    vsa_tile_size: int | None = None
    sparse: SparseConfig | None = None
    loras: Iterable[Lora] | None = None
    cache: CacheConfig | None = None
    controls: Iterable[Control | EncodedControl] | None = None
    denoise: float | None = None
    warnings: Iterable[str] = ()  # the caller's own, such as how it fitted its inputs, for the report
    external_sampler: bool = False  # another program's `sampler` steps, on `sigmas` that need not fall


@dataclass(frozen=True)
class ResolvedParams:
    """A run's settings, checked and with every default filled in."""

    checkpoint: Checkpoint
    recipe: DistillSpec
    schedule: Schedule
    sampler: str
    seed: int
    loras: tuple[Adapter, ...]
    cache: CacheConfig | None
    attention: AttentionConfig
    notices: tuple[str, ...]
    controls: tuple[ResolvedControl, ...] = ()

    @property
    def working_cache(self) -> CacheConfig | None:
        """The cache, or None also if it could never reuse a step, so that it then costs nothing."""
        cache = self.cache
        return cache if cache and cache.most_saved(self.schedule.steps, self.checkpoint.dit.blocks) else None

    @property
    def files(self) -> set[Path]:
        """The weights files that sampling reads."""
        return files_of(
            [self.checkpoint.components[Part.DIT], *(control.file for control in self.controls)], self.loras
        )

    def summary(self, segments: Sequence[Segment], sequences: int = 1) -> RunSummary:
        """Describe the run to the planner. `segments` are those of the longest of its sequences."""
        steps = self.schedule.steps
        controls = [(control.file, len(control.active_steps(self.schedule)) / steps) for control in self.controls]
        return RunSummary(segments, self.attention, self.loras, self.working_cache, sequences, controls)

    def planned_times(self, conditioning: Conditioning) -> tuple[float, ...]:
        """Return the timesteps whose AdaLN modulation the workers compute ahead."""
        schedule = self.schedule

        def times_of(conditioning: Conditioning) -> tuple[float, ...]:
            steps = (conditioning.timesteps(sigma, schedule.audio_sigma(sigma)) for sigma in schedule.sigmas[:-1])
            return tuple(dict.fromkeys(timestep for step in steps for timestep in step))

        masked, unmasked = times_of(conditioning), times_of(conditioning.unmasked())
        return masked if len(masked) <= len(unmasked) + PLANNED_MASK_TIMES else unmasked

    def pdd_mix(self) -> tuple[Tensor, Tensor] | None:
        """Return the weights of a PDD model's video and audio heads at each step."""
        schedule, heads = self.schedule, self.recipe.heads
        if heads is None:
            return None
        return heads.mix(schedule.video_shift)[schedule.first :], heads.mix(schedule.audio_shift)[schedule.first :]

    def with_warnings(self, *warnings: str) -> "ResolvedParams":
        return replace(self, notices=tuple(dict.fromkeys((*self.notices, *warnings))))

    def warnings(self, conditioning: Conditioning | None = None) -> list[str]:
        """Return what may cost quality, as far as it is known before sampling.

        Given the conditioning, it also says if the model was trained for another task.
        """
        warnings = list(self.notices)
        if conditioning is None:
            return warnings
        variant = self.checkpoint.variant
        task = TEXT
        if conditioning.references:
            task = REFERENCES
        elif conditioning.keyframes:
            task = KEYFRAMES
        if conditioning.references and all(reference.video is None for reference in conditioning.references):
            warnings.append("H3 was not trained on sound as the only reference, so it may follow that sound loosely.")
        if self.recipe.task not in (None, task):
            warnings.append(f"{self.recipe.source} was distilled for {self.recipe.task}, and this run has {task}.")
        elif (task, variant) in ((KEYFRAMES, "ref2va"), (REFERENCES, "fl2va")):
            other = "FL2VA" if task == KEYFRAMES else "Ref2VA"
            warnings.append(f"{task.capitalize()} are what {other} was trained for, and this transformer is {variant}.")
        return warnings


def resolve_params(
    params: SamplingParams, checkpoint: Checkpoint, execution: ExecutionConfig, devices: int, vendor: Vendor
) -> ResolvedParams:
    adapters = open_loras(params.loras, checkpoint)
    lora_recipes = [recipe_of(adapter) for adapter in adapters]
    recipe = governing(regrouped(checkpoint.recipe, params.steps, params.sigmas), lora_recipes)
    notes = [*checkpoint.notices, *params.warnings]
    shifts = params.video_shift, params.audio_shift
    if params.external_sampler:
        schedule = external_schedule(params.sigmas, shifts, recipe, lora_recipes, notes)
    else:
        schedule = schedule_for(recipe, lora_recipes, params.steps, params.sigmas, *shifts, params.denoise)
    notes += [notice for adapter in adapters for notice in notices(adapter, checkpoint.variant)]
    notes += [
        f"{lora.source} does not get its own steps, because {recipe.source} has a fixed schedule."
        for lora in lora_recipes
        if recipe.fixed and lora.base_sigmas and lora is not recipe
    ]
    if params.steps is None and params.sigmas is None and not params.external_sampler and not recipe.fixed:
        notes += unknown_steps(lora_recipes)
    sampler = _sampler(params, recipe)
    controls = open_controls(params.controls, checkpoint, schedule)
    notes += control_notices(controls, None if params.external_sampler and params.sigmas is None else schedule)

    cache = params.cache
    if not isinstance(cache, CacheConfig | None):
        raise H3Error(f'cache is {cache!r:.60}. Give a CacheConfig, like CacheConfig.preset("balanced").')
    if cache:
        cache = cache.fitted(schedule.steps, checkpoint.dit.blocks)
        notes += cache.notices(schedule.steps, checkpoint.dit.blocks)

    pattern: Pattern = DENSE
    if params.sparse is not None:
        _refuse_vsa_settings(params, execution)
        pattern = requested_pattern(params.sparse, vendor, recipe, schedule, checkpoint.dit.blocks, notes)
        execution.check_sparse(devices, checkpoint.dit, f"The method {params.sparse.method}")
    elif vsa := _vsa(params, recipe, execution.attention == SPARSE, notes):
        pattern = FastVSA(**vars(vsa)) if execution.attention == FAST else vsa
        execution.check_sparse(devices, checkpoint.dit, recipe.source if recipe.sparse else "vsa_sparsity")
    elif execution.attention == FAST:
        pattern = fast_pattern(vendor, schedule, checkpoint.dit.blocks)
    return ResolvedParams(
        checkpoint=checkpoint,
        recipe=recipe,
        schedule=schedule,
        sampler=sampler,
        seed=whole_number("seed", params.seed, 0, MAX_SEED),
        loras=adapters,
        cache=cache,
        attention=AttentionConfig(execution.dense_backend, pattern),
        notices=tuple(dict.fromkeys(notes)),
        controls=controls,
    )


def _sampler(params: SamplingParams, recipe: DistillSpec) -> str:
    sampler = samplers.DEFAULT_SAMPLER if params.sampler is None else params.sampler
    if not params.external_sampler:
        one_of("sampler", sampler, samplers.SAMPLERS)
    if sampler != "euler" and recipe.heads:
        raise H3Error(
            f"sampler is {sampler}, but the PDD heads of {recipe.source} are exact only under Euler. Use euler."
        )
    return sampler


def _refuse_vsa_settings(params: SamplingParams, execution: ExecutionConfig) -> None:
    """A SparseConfig replaces FastH3's pattern, so the settings of that pattern would go unheeded beside it."""
    given = [name for name, value in vars(params).items() if name.startswith("vsa_") and value is not None]
    if execution.attention == SPARSE:
        given.append(f"attention={SPARSE}")
    if given:
        raise H3Error(
            f"Both sparse and {given[0]} set the sparse attention. Remove the sparse setting or node, or "
            f"leave {given[0].partition('=')[0]} at its default."
        )


def _vsa(params: SamplingParams, recipe: DistillSpec, by_name: bool, notes: list[str]) -> VSA | None:
    """Return FastH3's sparse pattern if the model or the user asks for it. It adds its notices to `notes`."""
    sparsity, keep, tile = params.vsa_sparsity, params.vsa_ref_keep_rate, params.vsa_tile_size
    if sparsity is not None and not 0 <= finite_number("vsa_sparsity", sparsity) < 1:
        raise H3Error(f"vsa_sparsity is {sparsity}. Give a number from 0 to below 1.")
    if keep is not None and recipe.ref_keep_rate is None:
        raise H3Error(
            f"vsa_ref_keep_rate is for FastH3's PDD checkpoint, and {recipe.source} is not it. Leave it at its "
            "default (-1 on the node)."
        )
    if keep is not None and not 0 < finite_number("vsa_ref_keep_rate", keep) < 1:
        raise H3Error(f"vsa_ref_keep_rate is {keep}. Give a number between 0 and 1.")
    if tile is not None and whole_number("vsa_tile_size", tile, 64, 256) not in TILE_SHAPES:
        raise H3Error(f"vsa_tile_size is {tile}. Choose 64, 128 or 256.")
    if recipe.tile and tile not in (None, recipe.tile):
        raise H3Error(f"vsa_tile_size is {tile}, but {recipe.source} was trained with {recipe.tile}. Use that.")
    if not recipe.sparse:
        if sparsity is None and tile is None and not by_name:
            return None
        notes.append(f"{recipe.source} was trained with dense attention, so sparse attention will cost quality.")
    elif sparsity is None and recipe.sparsity is None:
        if params.external_sampler:  # its graph says how, or else means dense attention
            return None
        raise H3Error(
            f"{recipe.source} was trained with sparse attention, but does not record how. Restore its published name "
            "or its fastvideo_inference.json, or set vsa_sparsity, steps and the shifts yourself."
        )
    trained = {"vsa_sparsity": recipe.sparsity, "vsa_ref_keep_rate": recipe.ref_keep_rate}
    for (name, value), given in zip(trained.items(), (sparsity, keep), strict=True):
        if value is not None and given not in (None, value):
            notes.append(f"{name} is {given}, and {recipe.source} was trained with {value}.")
    sparsity = next(value for value in (sparsity, recipe.sparsity, UNTRAINED.sparsity) if value is not None)
    return VSA(
        int(tile or recipe.tile or UNTRAINED.tile), float(sparsity), float(keep) if keep else recipe.ref_keep_rate
    )
