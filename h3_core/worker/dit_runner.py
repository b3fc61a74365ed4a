"""A worker's side of a run of the DiT: load it, set its sequences up, and predict step by step."""

import hashlib
import time
from dataclasses import dataclass, field, replace
from functools import partial

from ..attention import registry as attention_registry
from ..attention.kernel import Attend
from ..cache.block_cache import StepCache
from ..cache.config import SPECTRUM
from ..cache.decision import Decision
from ..cache.spectrum import Spectrum
from ..model.adaln import TIME_LAYERS, AdaLNTable
from ..model.dit import DiT, offloaded_blocks
from ..model.forward_context import ForwardContext
from ..model.packing import Packing
from ..model.sequence_setup import set_up_sequence
from ..ops import registry as ops_registry
from ..parallel.mesh import ProcessGroups
from ..parallel.tensor_parallel import TPShard
from ..rpc import requests
from ..rpc.run_config import RunConfig
from ..runtime.devices import Device
from ..weights.file_watch import FileWatch, files_of
from ..weights.loader import Weights
from ..weights.lora.sharding import Patches
from . import rates
from .control_runner import ControlRunner, ControlSequence
from .model_cache import ModelCache


@dataclass
class _Sequence:
    ctx: ForwardContext
    controls: ControlSequence
    cache: StepCache | Spectrum | None = None
    cached_under: list[int] | None = None  # the controls that were active in the steps that the cache remembers


@dataclass(frozen=True)
class _Run:
    """Everything that lives from LoadDiT to EndRun."""

    config: RunConfig
    dit: DiT
    weights: Weights
    adaln: AdaLNTable
    dense: Attend
    ops: ops_registry.ChosenOps
    controls: ControlRunner
    files: FileWatch
    sequences: dict[int, _Sequence] = field(default_factory=dict)  # by slot

    def describe(self) -> requests.LoadedDiT:
        streamed = self.dit.blocks.streamed + sum(blocks.streamed for blocks in self.controls.blocks)
        return requests.LoadedDiT(streamed, self.ops.providers)


class DiTRunner:
    def __init__(self, device: Device, models: ModelCache, groups: ProcessGroups) -> None:
        self._device = device
        self._models = models
        self._groups = groups
        self._loaded: _Run | None = None

    @property
    def _run(self) -> _Run:
        assert self._loaded is not None, "LoadDiT must come first"
        return self._loaded

    def drop_run(self) -> None:
        self._loaded = None

    def choose_attention(self, request: requests.ChooseAttention) -> requests.KernelChoice:
        attention, dtype, head_dim = request.attention, request.dtype, request.head_dim
        kernel, attend = attention_registry.choose(
            attention.kernel, self._device, dtype, head_dim, request.need_lse, request.previous
        )
        pattern = attention.pattern.describe(self._device, dtype, head_dim)
        notices = pattern.notices
        could_be_faster = False
        if kernel.exact and attention.kernel == attention_registry.FAST:
            notices += (f"attention=fast found no 8-bit kernel on this {self._device.vendor.value} device.",)
        elif kernel.exact:
            could_be_faster = attention_registry.has_faster_kernel(self._device, dtype)
        return requests.KernelChoice(
            dense=kernel.label,
            lse=kernel.lse,
            pattern=pattern.label,
            notices=notices,
            could_be_faster=could_be_faster,
            dense_tflops=rates.attention_tflops(attend, self._device, dtype, head_dim),
            dense_backend=kernel.backend,
            sparse_in_int8=pattern.in_int8,
        )

    def load(self, request: requests.LoadDiT) -> requests.LoadedDiT:
        self.drop_run()
        config, models, device = request.config, self._models, self._device
        entry = models[config.model]
        dit_config, weights = entry.read(config.dtype)
        loras = [models.adapter(lora, dit_config) for lora in config.loras]
        weights = replace(weights, patches=Patches(loras))
        _, dense = attention_registry.choose(
            config.attention.kernel,
            device,
            config.dtype,
            dit_config.head_dim,
            config.layout.ring > 1,
            request.dense_kernel,
        )

        shard = TPShard.of(config.layout, self._groups.rank, dit_config)
        blocks = entry.keep("blocks", (config.dtype, shard), lambda: offloaded_blocks(dit_config, weights, shard))
        blocks.patch(weights.patches)
        controls = ControlRunner(config, models, dit_config, shard)
        files = FileWatch(files_of([entry.component, *controls.files], loras))
        models.retry_on_oom(lambda: models.make_room(request.activation_bytes, blocks, controls.blocks))

        adaln_key = config.dtype, weights.patches.identity(TIME_LAYERS)
        adaln = entry.keep("modulation", adaln_key, lambda: AdaLNTable(dit_config, weights))
        models.retry_on_oom(lambda: adaln.plan(request.times), blocks)
        models.retry_on_oom(lambda: controls.load(request.times, dit_config, weights, adaln), blocks)

        ops = models.retry_on_oom(lambda: ops_registry.choose(device, config.dtype, dit_config), blocks)
        dit = DiT(dit_config, weights, blocks, request.pdd_mix)
        self._loaded = _Run(config, dit, weights, adaln, dense, ops, controls, files)
        return self._loaded.describe()

    def reserve(self, request: requests.ReserveMemory) -> requests.LoadedDiT:
        run, models = self._run, self._models
        models.retry_on_oom(lambda: models.make_room(request.activation_bytes, run.dit.blocks, run.controls.blocks))
        return run.describe()

    def begin(self, request: requests.BeginSequence) -> requests.Shard:
        run, config = self._run, self._run.config
        run.sequences.pop(request.slot, None)
        packing = Packing(request.conditioning, request.shape)
        premises = config, request.shape, packing.segments, packing.runs(range(len(packing)))
        self._groups.agree(hashlib.sha256(repr(premises).encode()).digest())
        mesh = self._groups.mesh(config.layout)

        def set_up() -> _Sequence:
            head_dim = run.dit.config.head_dim
            pattern = config.attention.pattern.build(packing.segments, run.dense, self._device, config.dtype, head_dim)
            text = request.conditioning.text
            ctx = set_up_sequence(run.dit, run.weights, text, packing, mesh, run.dense, pattern, run.ops.ops)
            return _Sequence(
                ctx, run.controls.begin(request.hints, packing, mesh, run.dense, ctx, run.dit.config.heads)
            )

        sequence = run.sequences[request.slot] = self._models.retry_on_oom(set_up, run.dit.blocks)
        video, audio = sequence.ctx.video_tokens, sequence.ctx.audio_tokens
        return requests.Shard((video.start, video.stop), (audio.start, audio.stop))

    def _cache_for(self, sequence: _Sequence, sigma: float) -> StepCache | Spectrum | None:
        """Return the sequence's cache. It starts afresh where a ControlNet begins or ends: what it holds is stale."""
        config, ctx = self._run.config.cache, sequence.ctx
        active_controls = self._run.controls.active_at(sigma)
        if config is not None and active_controls != sequence.cached_under:
            sequence.cached_under = active_controls
            token_counts = len(ctx.conditions), len(ctx.audio_tokens), len(ctx.video_tokens)
            if config.method == SPECTRUM:
                sequence.cache = Spectrum(config.flags, token_counts)
            else:
                sequence.cache = StepCache(config, token_counts, self._groups.world.all_reduce)
        return sequence.cache

    def predict(self, request: requests.Predict) -> requests.Prediction:
        run = self._run
        sequence = run.sequences[request.slot]
        cache = self._cache_for(sequence, request.sigma)
        ctx = sequence.ctx.at_step(request.step, request.sigma)
        schedule = partial(cache.schedule, request.step, len(run.dit.blocks)) if cache else None
        modulation = run.adaln.at(request.times)
        controls = run.controls.streams(sequence.controls, ctx.position, request.times)
        video, audio = request.video.to(self._device.torch), request.audio.to(self._device.torch)

        started = time.perf_counter()
        video, audio = run.dit(video, audio, modulation, ctx, schedule, controls)
        self._device.synchronize()
        seconds = time.perf_counter() - started

        if run.config.layout.place(self._groups.rank).tensor:  # the first of its tensor group returns the same tokens
            video, audio = video[:0], audio[:0]
        decision = cache.decision if cache else Decision(False)
        return requests.Prediction(video.cpu(), audio.cpu(), decision, seconds, run.files.newly_changed())

    def end(self, request: requests.EndRun) -> None:
        self.drop_run()
        self._device.release()
