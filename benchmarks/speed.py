"""A forward, a decode and a whole request on one device, beside the peers: with exact kernels, and with fast ones."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from h3_core import H3, Clip, SparseConfig
from h3_core.attention import registry
from h3_core.engine.params import SamplingParams
from h3_core.errors import H3Error
from h3_core.geometry import SAMPLE_RATE, ClipShape, Latents
from h3_core.media.output import check_output
from h3_core.pool.pool import Pool
from h3_core.runtime.memory import GIB

from . import model
from .bench import DTYPE, MAX_ERROR, Bench, Timing, conditioning, noise, relative_error, show
from .peers import ComfyUI, Decode, Forward

OURS = "H3 Pool"
FLOOR = "Floor"
SIGMA = 0.5
REQUEST_STEPS = 2
WARM_UP_CLIP = ClipShape(64, 64, 22)
CLEAR_REGRESSION = 1.5  # on a CPU, where speed is only a guard: the most time, relative to the floor's or a peer's
MAX_INEXACT_ERROR = 0.2  # two engines round differently, and may then choose other tiles


@dataclass(frozen=True)
class Mode:
    """The weights and the attention that all engines of a comparison use."""

    name: str
    int8_weights: bool = False
    attention: str = "auto"
    sparse: SparseConfig | None = None

    def state(self, bench: Bench) -> model.State:
        return bench.int8_state if self.int8_weights else bench.dit_state

    def ours(self, bench: Bench, pool: Pool) -> H3:
        return bench.engine(pool, "int8 dit" if self.int8_weights else "dit", self.state(bench), self.attention)

    def params(self, sigmas: list[float]) -> SamplingParams:
        """Return a schedule on which video and audio share their sigmas, as they do in the peers."""
        return SamplingParams(sigmas=sigmas, video_shift=1.0, audio_shift=1.0, sparse=self.sparse)

    def theirs(self, bench: Bench) -> dict[str, Forward]:
        """Return the peers' forwards. Only ComfyUI has the int8 and sparse kernels."""
        arguments = bench.dit, self.state(bench), DTYPE, conditioning(bench.dit)
        forwards = {}
        for peer in bench.peers:
            if isinstance(peer, ComfyUI):
                forwards[peer.name] = peer.transformer(*arguments, self.attention == "int8", self.sparse)
            elif not self.int8_weights:
                forwards[peer.name] = peer.transformer(*arguments)
        return forwards


EXACT = Mode("bfloat16")
INT8_WEIGHTS = Mode("int8 weights", int8_weights=True)
INT8_ATTENTION = Mode("int8 weights and attention", int8_weights=True, attention="int8")
INT8_AND_SOL = Mode("int8 and Sol", int8_weights=True, attention="int8", sparse=SparseConfig(start=0))


def forward(bench: Bench) -> None:
    with Pool(bench.devices[:1]) as pool:
        _forward(bench, pool, EXACT)
        if not bench.on_cpu:
            _forward(bench, pool, INT8_WEIGHTS)


def request(bench: Bench) -> None:
    with Pool(bench.devices[:1]) as pool:
        _request(bench, pool, EXACT)


def fast(bench: Bench) -> None:
    """Time int8 attention and Sol, which is sparse in every step here."""
    what = "The fast rows (int8 attention, and int8 with Sol)"
    if bench.on_cpu:
        bench.skip(what, "they need a GPU")
        return
    try:
        registry.choose("int8", bench.device, DTYPE, bench.dit.head_dim, need_lse=False)
    except H3Error as error:
        bench.skip(what, str(error).rstrip("."))
        return
    with Pool(bench.devices[:1]) as pool:
        _forward(bench, pool, INT8_ATTENTION)
        _forward(bench, pool, INT8_AND_SOL)
        _request(bench, pool, INT8_AND_SOL)


def decode(bench: Bench) -> None:
    with Pool(bench.devices[:1]) as pool:
        h3 = EXACT.ours(bench, pool)
        decoders = {peer.name: peer.decoder(bench.vae, bench.vae_state, bench.decoder_dtype) for peer in bench.peers}

        def runners(shape: ClipShape) -> dict[str, Callable[[], Tensor]]:
            x = noise(bench.dit, shape)
            theirs = {name: partial(decoder, x.video) for name, decoder in decoders.items()}
            return {OURS: lambda: h3.decode(x)[0], **theirs}

        for warm_up in runners(WARM_UP_CLIP).values():
            warm_up()
        timings, results = bench.race(runners(bench.sizes.decoded))
    details = f"{bench.sizes.decoded}, {bench.vae.decoder_blocks} block(s) in {bench.decoder_dtype}"
    _compare(bench, "Decode", details, timings, results, MAX_ERROR)


def _forward(bench: Bench, pool: Pool, mode: Mode) -> None:
    h3 = mode.ours(bench, pool)
    prompt = conditioning(bench.dit)
    x = noise(bench.dit, bench.sizes.clip)
    with h3.session(h3.sampling(mode.params([SIGMA, 0]))) as session:
        runners: dict[str, Callable[[], Latents | None]] = {OURS: partial(session.predict, prompt, x, SIGMA)}
        runners[OURS]()  # this loads the weights and sets the sequence up, which a run does once
        report = session.report()
        for name, predict in mode.theirs(bench).items():
            predict(noise(bench.dit, WARM_UP_CLIP), SIGMA)
            runners[name] = partial(predict, x, SIGMA)
        if mode is EXACT:
            runners[FLOOR] = _floor(bench, report["tokens"])
        timings, results = bench.race(runners)
        held = pool.workers.group.members[0].heartbeat.used if pool.workers else 0

    what = f"Forward, {mode.name}"
    details = f"{bench.dit.blocks} block(s), {report['tokens']:,} tokens, {report['attention']}, {held / GIB:.1f} GiB"
    _compare(bench, what, details, timings, results, MAX_INEXACT_ERROR if mode.int8_weights else MAX_ERROR)
    if mode is EXACT:
        limit = CLEAR_REGRESSION if bench.on_cpu else 1.1
        bench.figures.at_most(f"{what}: our time relative to the floor", timings[OURS] / timings[FLOOR], limit)


def _floor(bench: Bench, tokens: int) -> Callable[[], None]:
    """Return the least that a forward must do: the blocks' matmuls, into ready memory, and their attention."""
    config = bench.dit
    dtype = DTYPE
    if bench.on_cpu:  # one without bfloat16 instructions is faster in float32, and our workers then use that
        trials = [torch.randn(512, 512, dtype=precision) for precision in (DTYPE, torch.float32)]
        narrow, wide = bench.device.race([partial(F.linear, matrix, matrix) for matrix in trials])
        dtype = DTYPE if narrow <= wide else torch.float32
    random = partial(torch.randn, dtype=dtype, device=bench.device.torch)
    inner = config.heads * config.head_dim
    layers = (
        (3 * inner, config.hidden),
        (config.hidden, inner),
        (2 * config.ffn, config.hidden),
        (config.hidden, config.ffn),
    )
    matmuls = [(random(tokens, inputs), random(outputs, inputs), random(tokens, outputs)) for outputs, inputs in layers]
    _, attend = registry.choose("auto", bench.device, dtype, config.head_dim, need_lse=False)
    q, k, v = random(3, tokens, config.heads, config.head_dim)

    def run() -> None:
        for _ in range(config.blocks):
            attend(q, k, v, False)
            for x, weight, out in matmuls:
                torch.mm(x, weight.T, out=out)

    return run


def _request(bench: Bench, pool: Pool, mode: Mode) -> None:
    """Time a clip from its encoded prompt to its file. The peers' sound is silence, which costs them less than ours."""
    output = bench.folder / "clip.mp4" if importlib.util.find_spec("av") else None
    if output is None:
        bench.skip(f"Saving the file in a request, {mode.name}", "av is not installed")
    sigmas = [1 - step / REQUEST_STEPS for step in range(REQUEST_STEPS + 1)]
    h3 = mode.ours(bench, pool)

    def ours(shape: ClipShape) -> Clip:
        latents, _ = h3.sample(conditioning(bench.dit), shape, h3.sampling(mode.params(sigmas)))
        return h3.finish(latents, {}, check_output(output))

    def theirs(predict: Forward, decoder: Decode, shape: ClipShape) -> Clip:
        x = noise(bench.dit, shape)
        for sigma in sigmas[:-1]:  # Euler
            velocity = predict(x, sigma)
            x = Latents(x.video + velocity.video / REQUEST_STEPS, x.audio + velocity.audio / REQUEST_STEPS)
        clip = Clip(decoder(x.video), torch.zeros(2, SAMPLE_RATE), x, {})
        if output is not None:
            clip.save(output)
        return clip

    engines: dict[str, Callable[[ClipShape], Clip]] = {OURS: ours}
    forwards = mode.theirs(bench)
    for peer in bench.peers:
        if peer.name in forwards:
            decoder = peer.decoder(bench.vae, bench.vae_state, bench.decoder_dtype)
            engines[peer.name] = partial(theirs, forwards[peer.name], decoder)
    for engine in engines.values():
        engine(WARM_UP_CLIP)
    timings, clips = bench.race({name: partial(engine, bench.sizes.decoded) for name, engine in engines.items()})
    results = {name: clip.video for name, clip in clips.items()}  # ours were not kept, so they decode again, untimed
    details = f"{bench.sizes.decoded}, {REQUEST_STEPS} steps, with the weights loaded"
    max_error = MAX_INEXACT_ERROR if mode.int8_weights else MAX_ERROR
    _compare(bench, f"Request, {mode.name}", details, timings, results, max_error)


def _compare(
    bench: Bench,
    what: str,
    details: str,
    timings: Mapping[str, Timing],
    results: Mapping[str, Tensor | Latents | None],
    max_error: float,
) -> None:
    """Show a race, and hold it to its targets. A peer's time means something only if its result agrees with ours."""
    ours = results[OURS]
    assert ours is not None
    bench.figures.add(f"{what}: size", details)
    bench.figures.add(f"{what}: seconds", ", ".join(f"{name} {timing.median:.2f}" for name, timing in timings.items()))
    rows = [["Engine", "Median seconds (runs in range)", "Against ours", "Error from ours"]]
    for name, timing in timings.items():
        result = results[name]
        error_text = ""
        if name != OURS and result is not None:
            error = relative_error(result, ours)
            error_text = f"{error:.1e}"
            bench.figures.at_most(f"{what}: error of {name} from ours", error, max_error)
            limit = CLEAR_REGRESSION if bench.on_cpu else 1.0
            bench.figures.at_most(f"{what}: our time relative to {name}", timings[OURS] / timing, limit)
        rows.append([name, str(timing), f"{timing / timings[OURS]:.2f}", error_text])
    show(f"{what}: {details}", rows)
