"""SparseConfig and attention=fast on real workers, against diffusers with comfy-kitchen's CPU form as its attention."""

import itertools
import json
from dataclasses import replace

import pytest
import torch

from h3_core import CacheConfig, H3Error, SparseConfig
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.cli import main
from h3_core.engine.params import SamplingParams
from h3_core.inputs.conditions import prepare_inputs
from h3_core.inputs.control import EncodedControl
from h3_core.sampling.noise import initial_noise
from support import controlnets, difference, fasth3, kitchen, runs
from support.formula import attention

PROMPT = " ".join(["cat"] * 90)  # so that the first tile holds only text
SIZE = {"width": 352, "height": 288, "frames": 22}
AUDIO_TOKENS = 74
GRID = (7, 9, 11)
BLOCKS = 3
EVERYWHERE = {"start": 0, "min_tokens": 0, "extra_tokens": 0}
SOL = SparseConfig("sol", **EVERYWHERE)
SLA = SparseConfig("sla", keep=0.25, **EVERYWHERE)
VSA = SparseConfig("vsa", keep=0.2, start=0, min_tokens=0)


@pytest.fixture(scope="module")
def scene(pools, checkpoint):
    """The conditioning, the shape and the noise."""
    shape = prepare_inputs((), **SIZE).shape
    return runs.on(pools(1), checkpoint).encode(PROMPT, {}, ()), shape, initial_noise(checkpoint.dit, shape, 3)


@pytest.fixture(scope="module")
def run(pools, checkpoint, scene):
    def run(sparse, ranks=1, model=checkpoint, layout=None, **params):
        conditioning, shape, noise = scene
        h3 = runs.on(pools(ranks), model, **layout or {})
        return h3.sample(conditioning, shape, h3.sampling(SamplingParams(sparse=sparse, **params)), noise)

    return run


@pytest.fixture
def in_diffusers(pipeline, scene, monkeypatch):
    """Gives diffusers' latents, with comfy-kitchen's attention in the steps and blocks for which `is_sparse` holds."""

    def generate(config, base_sigmas, shifts=(12, 3), is_sparse=lambda step, block: True, gates=None):
        calls = itertools.count()

        def attend(q, k, v, gate, segments):
            if is_sparse(*divmod(next(calls), BLOCKS)):
                return kitchen.reference(config, segments, q, k, v, gate)
            return attention(q, k, v)[0]

        def segments(tokens):
            return [[tokens - AUDIO_TOKENS - GRID[0] * GRID[1] * GRID[2], AUDIO_TOKENS, GRID]]

        monkeypatch.setattr(fasth3.sparse, "attention", attend)
        gates = gates or {name: 0 * gate for name, gate in fasth3.invent(pipeline.transformer)[0].items()}
        sigmas = [[shift * u / (1 + (shift - 1) * u) for u in base_sigmas] for shift in shifts]
        return fasth3.generate(pipeline, pipeline.transformer, PROMPT, scene[2], SIZE, sigmas, None, gates, segments)

    return generate


@pytest.mark.parametrize(("config", "name"), [(SOL, "Sol"), (SLA, "SLA"), (VSA, "VSA")], ids=["sol", "sla", "vsa"])
def test_a_method_matches_comfy_kitchen_in_a_whole_forward_on_one_two_and_three_ranks(run, in_diffusers, config, name):
    expected = in_diffusers(config, [1, 0])
    latents, report = run(config, steps=1)
    print(f"{name}: {difference(latents, expected):.1e}; from dense {difference(latents, run(None, steps=1)[0]):.1e}")
    assert difference(latents, expected) < 2e-5 and difference(latents, run(None, steps=1)[0]) > 0.01
    assert report["attention"] == f"{name} (portable) and PyTorch CPU flash" and report["sparse"]["steps"] == [0]
    for ranks, layout in ((2, {}), (3, {"ulysses": 3, "shares": (1.0, 4.0, 2.0)}), (2, {"tensor": 2})):
        shared, report = run(config, ranks, layout=layout, steps=1)
        print(f"{ranks} ranks, {layout}: {difference(shared, latents):.1e}")
        assert difference(shared, latents) < 1e-5 and report["layout"]["ring"] == 1


@pytest.mark.parametrize(
    ("config", "sparse_places"), [(replace(SOL, dense_blocks=(0,)), [2]), (VSA, [])], ids=["sol", "vsa"]
)
def test_a_controlnets_block_is_as_sparse_as_the_one_it_follows_except_under_vsa(
    run, in_diffusers, pipeline, scene, tmp_path, monkeypatch, config, sparse_places
):
    state, places = controlnets.invent(pipeline.transformer, blocks=2), (0, 2)
    hint = torch.randn(1, 49, *scene[1].latent_size, generator=torch.Generator().manual_seed(0))
    place_of_call = iter(places)

    def attend(q, k, v, **_):
        if next(place_of_call) in sparse_places:
            return kitchen.reference(config, [len(q), AUDIO_TOKENS, GRID], q, k, v)
        return attention(q, k, v)[0].float()

    monkeypatch.setattr(controlnets.diffsynth("models.minimax_h3_dit"), "_sdpa_varlen_attention", attend)
    with controlnets.beside(pipeline.transformer, controlnets.Applied(state, places, hint)):
        expected = in_diffusers(config, [1, 0], is_sparse=lambda step, block: block not in config.dense_blocks)
    control = EncodedControl(controlnets.save(tmp_path / "union.safetensors", state, places), hint)
    assert difference(run(config, ranks=2, steps=1, controls=[control])[0], expected) < 2e-4


def test_start_end_and_dense_blocks_leave_those_steps_and_blocks_dense(run, in_diffusers):
    config = replace(SLA, start=0.25, end=0.6, dense_blocks="1")
    expected = in_diffusers(
        config, [1, 0.75, 0.5, 0.25, 0], is_sparse=lambda step, block: step in (1, 2) and block != 1
    )
    latents, report = run(config, steps=4)
    assert difference(latents, expected) < 2e-5
    assert json.loads(json.dumps(report))["sparse"] == {
        "method": "sla",
        "keep": 0.25,
        "start": 0.25,
        "end": 0.6,
        "dense_blocks": [1],
        "min_tokens": 0,
        "extra_tokens": 0,
        "sinks": "exact_kv_and_rows",
        "steps": [1, 2],
    }


@pytest.fixture(scope="module")
def gated(pipeline, tmp_path_factory):
    """FastH3's 4-step preview, and its gates."""
    gates, _ = fasth3.invent(pipeline.transformer)
    root = fasth3.export(tmp_path_factory.mktemp("preview"), pipeline.transformer, gates, fasth3.PREVIEW)
    return open_checkpoint(root, {}), gates


def test_vsa_on_fasth3_uses_its_gates_in_the_sparse_steps_only(run, in_diffusers, gated, caplog):
    model, gates = gated
    config = replace(VSA, start=0.2)
    expected = in_diffusers(config, [0.999, 0.749, 0.5, 0.25, 0], is_sparse=lambda step, block: step > 0, gates=gates)
    latents, report = run(config, 2, model)
    assert difference(latents, expected) < 2e-5 and report["vsa"] is None
    assert "replaces the sparse attention" in caplog.text


def test_fasth3_refuses_the_other_methods_and_keeps_its_own_rule_under_fast(run, gated):
    model, _ = gated
    with pytest.raises(H3Error, match=r"trained with a sparse attention of its own.*use the method vsa"):
        run(SOL, model=model)
    latents, report = run(None, model=model, layout={"attention": "fast"})
    assert difference(latents, run(None, model=model)[0]) == 0 and report["vsa"]["tile"] == 64 and not report["sparse"]


def test_it_combines_with_a_lora_and_the_cache(run, lora):
    params = {"steps": 3, "loras": [lora], "cache": CacheConfig(mask="101")}
    latents, report = run(SLA, **params)
    assert report["cached_steps"] == [1] and difference(run(SLA, 2, **params)[0], latents) < 1e-5
    for left_out in ("loras", "cache"):
        assert difference(run(SLA, **params | {left_out: None})[0], latents) > 0.01
    assert difference(run(None, **params)[0], latents) > 0.01


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (SparseConfig(start=0), "tokens are fewer than min_tokens, which is 12288"),
        (replace(SOL, dense_blocks="0-2"), "leave no step or block to be sparse"),
        (replace(SOL, start=0.5), "leave no step or block to be sparse"),
    ],
)
def test_a_run_that_stays_dense_is_exact_and_says_why(run, caplog, config, reason):
    latents, report = run(config, steps=1)
    assert difference(latents, run(None, steps=1)[0]) == 0 and reason in caplog.text
    assert report["attention"] == "PyTorch CPU flash" and report["sparse"]["steps"] == []


def test_settings_that_have_no_effect_are_named(run, caplog):
    _, report = run(SparseConfig("sol", keep=0.5, start=0, min_tokens=0), 2, steps=1)
    assert caplog.text.count("extra_tokens has no effect on Sol's portable kernel") == 1
    assert "sol does not use keep" in caplog.text and "Sol (portable, without extra tokens)" in report["attention"]


@pytest.mark.parametrize(
    ("config", "layout", "params", "message"),
    [
        (SOL, {"ring": 2}, {}, "does not run under Ring: it chooses among all the keys"),
        (None, {"ring": 2, "attention": "fast"}, {}, "does not run under Ring"),
        (None, {"attention": "int8"}, {}, "does not run on CPU devices. Use attention=auto, or attention=fast"),
        (SOL, {"attention": "vsa"}, {}, "Both sparse and attention=vsa"),
        (SOL, {}, {"vsa_sparsity": 0.5}, "Both sparse and vsa_sparsity"),
        (replace(SOL, dense_blocks=[3]), {}, {}, "names block 3, but the transformer has 3"),
        (SparseConfig("rainfusion"), {}, {}, "does not run on CPU devices"),
        ("sol", {}, {}, "Give a SparseConfig"),
    ],
)
def test_what_cannot_run_is_refused(run, config, layout, params, message):
    with pytest.raises(H3Error, match=message):
        run(config, 2, layout=layout, **params)


def test_fast_is_sol_with_comfyuis_defaults_unless_other_settings_are_given(pools, checkpoint):
    h3 = runs.on(pools(1), checkpoint, "fast")
    report = runs.settled(h3, steps=20).attention.pattern.report([12 * u / (1 + 11 * u) for u in (1, 0.85, 0.8, 0.05)])
    defaults = {"method": "sol", "tau": 1.3, "start": 0.2, "end": 1.0, "min_tokens": 12288, "extra_tokens": 256}
    assert report["sparse"] == defaults | {"dense_blocks": [], "sinks": "exact_kv_and_rows", "steps": [2, 3]}
    assert runs.settled(h3, sparse=SLA).attention.pattern.config == SLA


def test_the_fast_flag_writes_a_clip_on_a_cpu_and_reports_what_ran(tmp_path, capsys, caplog):
    command = "generate --model demo --devices cpu --prompt Cats --short-edge 96 --frames 22 --steps 2 --fast"
    flags = "--sparse-min-tokens 0 --sparse-dense-blocks 0-1"
    assert main([*command.split(), *flags.split(), "--output", str(tmp_path / "clip.mp4")]) == 0
    report = json.loads(capsys.readouterr().out.splitlines()[0])
    assert report["attention"] == "Sol (portable, without extra tokens) and PyTorch CPU flash"
    assert (report["sparse"]["steps"], report["sparse"]["dense_blocks"]) == ([1], [0, 1])
    assert "found no 8-bit kernel" in caplog.text and (tmp_path / "clip.mp4").stat().st_size
