"""A forward, a decode and a whole request on one device, beside the peers."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from h3_core import Clip
from h3_core.attention import registry
from h3_core.engine.params import SamplingParams
from h3_core.geometry import SAMPLE_RATE, ClipShape, Latents
from h3_core.pool.pool import Pool
from h3_core.runtime.memory import GIB

from . import model
from .bench import AGREEMENT, FLOOR, OURS, PROMPT_TOKENS, TINY, Bench, agreement, conditioning, noise, show_race
from .peers import Forward

SIGMA = 0.5
EQUAL_SHIFTS = {"video_shift": 1.0, "audio_shift": 1.0}


def floor(bench: Bench, rows: int, dtype: torch.dtype) -> Callable[[], None]:
    """Only the blocks' products, into ready memory, and attention. On a CPU, in the precision that is faster there."""
    config, device, inner = bench.dit, bench.device, bench.dit.heads * bench.dit.head_dim
    if bench.on_cpu:
        trials = [torch.randn(512, 512, dtype=own) for own in (dtype, torch.float32)]
        given, widened = device.race([partial(F.linear, x, x) for x in trials])
        dtype = dtype if given <= widened else torch.float32
    random = partial(torch.randn, dtype=dtype, device=device.torch)
    sides = (
        (3 * inner, config.hidden),
        (config.hidden, inner),
        (2 * config.ffn, config.hidden),
        (config.hidden, config.ffn),
    )
    operands = [(random(rows, inputs), random(outputs, inputs), random(rows, outputs)) for outputs, inputs in sides]
    attend, (q, k, v) = registry.choose("auto", device, dtype, 128, False)[1], random(3, rows, config.heads, 128)

    def run() -> None:
        for _ in range(config.blocks):
            attend(q, k, v, False)
            for x, weight, out in operands:
                torch.mm(x, weight.T, out=out)

    return run


def forward(bench: Bench) -> None:
    cases = {"bfloat16": torch.bfloat16, "int8": torch.bfloat16} | ({"float32": torch.float32} if bench.on_cpu else {})
    for name, dtype in cases.items():
        _forward(bench, name, dtype)


def _forward(bench: Bench, name: str, dtype: torch.dtype) -> None:
    # ComfyUI's int8 product on a CPU can take minutes for every thousand rows.
    shape = ClipShape(256, 256, 5) if name == "int8" and bench.on_cpu else bench.sizes.clip
    state = bench.dit_state if dtype is bench.dtype else model.random_state(bench.dit, dtype)
    state, given = model.in_int8(state) if name == "int8" else state, conditioning(bench.dit)
    peers = [peer for peer in bench.peers if (peer.name, name) != ("diffusers", "int8")]
    with Pool(bench.devices[:1]) as pool:
        h3 = bench.engine(pool, state, f"dit {name}", dtype=str(dtype).removeprefix("torch."))
        with h3.session(h3.sampling(SamplingParams(sigmas=[SIGMA, 0], **EQUAL_SHIFTS))) as session:  # type: ignore[arg-type]
            engines: dict[str, Forward] = {OURS: partial(session.predict, given)}
            engines |= {peer.name: peer.transformer(bench.dit, state, dtype, given) for peer in peers}
            agreement({own: run(noise(bench.dit, TINY), SIGMA) for own, run in engines.items()}, AGREEMENT[dtype])
            x, rows = noise(bench.dit, shape), PROMPT_TOKENS + shape.video_tokens + shape.audio_tokens
            engines[OURS](x, SIGMA)  # which plans this size, once a run
            runners: dict[str, Callable[[], object]] = {own: partial(run, x, SIGMA) for own, run in engines.items()}
            seconds, results = bench.race(runners | {FLOOR: floor(bench, rows, dtype)})
            used, kernel = (
                pool.workers.group.members[0].heartbeat.used if pool.workers else 0,
                session.report()["attention"],
            )
    title = f"Forward in {name}: {bench.dit.blocks} block(s), {rows:,} tokens, {kernel}"
    title += f"; our worker holds {used / GIB:.1f} GiB"
    show_race(title, seconds, agreement(results, AGREEMENT[dtype]))
    if name == "bfloat16":
        bench.target("a forward within 1.10 of the floor", seconds[OURS] / seconds[FLOOR] <= 1.1)
        for peer in peers:
            bench.target(f"a forward 1.10 times faster than {peer.name}", seconds[peer.name] / seconds[OURS] >= 1.1)


def decode(bench: Bench) -> None:
    with Pool(bench.devices[:1]) as pool:
        h3 = bench.engine(pool)
        decoders = {peer.name: peer.decoder(bench.vae, bench.vae_state, bench.decoder_dtype) for peer in bench.peers}

        def runners(shape: ClipShape) -> dict[str, Callable[[], torch.Tensor]]:
            x = noise(bench.dit, shape)
            return {OURS: lambda: h3.decode(x)[0]} | {name: partial(own, x.video) for name, own in decoders.items()}

        limit = AGREEMENT[bench.decoder_dtype]
        agreement({name: run() for name, run in runners(ClipShape(64, 64, 22)).items()}, limit)
        seconds, results = bench.race(runners(bench.sizes.decoded))
    title = f"Decoding {bench.sizes.decoded} with {bench.vae.decoder_blocks} blocks in {bench.decoder_dtype}"
    show_race(title, seconds, agreement(results, limit))


def request(bench: Bench) -> None:
    """From a remembered prompt to a saved file. The peers' sound is silence, which costs them less than ours."""
    shape, steps, given = bench.sizes.decoded, bench.sizes.steps, conditioning(bench.dit)

    def theirs(predict: Forward, decode: Callable[[torch.Tensor], torch.Tensor], shape: ClipShape) -> torch.Tensor:
        x = noise(bench.dit, shape)
        for step in range(steps):
            x = Latents(*(own + v / steps for own, v in zip(x, predict(x, 1 - step / steps), strict=True)))
        clip = Clip(decode(x.video), torch.zeros(2, SAMPLE_RATE), x, {})
        clip.save(bench.folder / "clip.mp4")
        return clip.video

    with Pool(bench.devices[:1]) as pool:
        h3 = bench.engine(pool)

        def ours(shape: ClipShape) -> torch.Tensor:
            latents, _ = h3.sample(given, shape, h3.sampling(SamplingParams(steps=steps, **EQUAL_SHIFTS)))  # type: ignore[arg-type]
            return h3.finish(latents, {}, bench.folder / "clip.mp4").video

        engines: dict[str, Callable[[ClipShape], torch.Tensor]] = {OURS: ours}
        for peer in bench.peers:
            decoder = peer.decoder(bench.vae, bench.vae_state, bench.decoder_dtype)
            engines[peer.name] = partial(
                theirs, peer.transformer(bench.dit, bench.dit_state, bench.dtype, given), decoder
            )
        agreement({name: run(ClipShape(64, 64, 22)) for name, run in engines.items()}, AGREEMENT[bench.dtype])
        seconds, results = bench.race({name: partial(run, shape) for name, run in engines.items()})
    show_race(
        f"A warm request: {shape}, {steps} steps, in {bench.dtype}", seconds, agreement(results, AGREEMENT[bench.dtype])
    )
