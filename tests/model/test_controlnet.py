"""ControlNets on real workers, against diffsynth's ControlNet beside diffusers' transformer, in float32."""

import copy
import functools
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from h3_core import CacheConfig
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.geometry import ClipShape
from h3_core.inputs.control import Control, EncodedControl
from h3_core.model.conditioning import ReferenceLatent
from h3_core.model.packing import Packing, latents_to_tokens
from h3_core.sampling.noise import initial_noise
from support import controlnets, difference, layouts, loras, quantise, reference, runs
from support.controlnets import Applied
from support.workers import pids

PROMPT = "A cat"
SHAPE = runs.SHAPE
SIZE = {"width": SHAPE.width, "height": SHAPE.height, "frames": SHAPE.frames}
STEPS = 3
PLACES = (0, 2)


def random_hint(seed=0, channels=49, shape=SHAPE):
    return torch.randn(1, channels, *shape.latent_size, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def state(pipeline):
    return controlnets.invent(pipeline.transformer, len(PLACES))


@pytest.fixture(scope="module")
def file(state, tmp_path_factory):
    path = tmp_path_factory.mktemp("controlnets") / "union.safetensors"
    return controlnets.save(path, controlnets.in_comfyui_names(state), PLACES)


@pytest.fixture(scope="module")
def noise(checkpoint):
    return initial_noise(checkpoint.dit, SHAPE, 0)


@pytest.fixture(scope="module")
def theirs(pipeline, noise):
    def latents(*controls):
        with controlnets.beside(pipeline.transformer, *controls):
            return reference.generate(pipeline, PROMPT, noise, STEPS, **SIZE)[0]

    return latents


@pytest.fixture(scope="module")
def ours(pools, checkpoint, noise):
    conditioning = runs.on(pools(1), checkpoint).encode(PROMPT, {})

    def sample(*controls, ranks=1, model=checkpoint, steps=STEPS, **options):
        h3 = runs.on(pools(ranks), model)
        return h3.sample(conditioning, SHAPE, runs.settled(h3, steps=steps, controls=controls, **options), noise)

    return sample


@pytest.mark.parametrize("ranks", [1, 3])
def test_it_matches_diffsynth(ours, theirs, state, file, ranks):
    latents, report = ours(EncodedControl(file, random_hint(), strength=0.8), ranks=ranks)
    assert difference(latents, theirs(Applied(state, PLACES, random_hint(), 0.8))) < 2e-4
    assert difference(latents, theirs(Applied(state, PLACES, random_hint(1), 0.8))) > 0.1, "a weak reference"
    assert report["controls"] == [{"path": str(file), "strength": 0.8, "blocks": [0, 2], "steps": [0, 1, 2]}]


def test_alibabas_names_need_no_metadata(ours, theirs, pipeline, tmp_path):
    state = controlnets.invent(pipeline.transformer, blocks=3, seed=1)
    hint = random_hint(channels=24)
    latents, _ = ours(EncodedControl(controlnets.save(tmp_path / "original.safetensors", state), hint))
    assert difference(latents, theirs(Applied(state, (0, 1, 2), hint))) < 2e-4


@pytest.mark.parametrize("ranks", [1, 3])
def test_stacked_controlnets_add_up_each_in_its_own_steps(ours, theirs, pipeline, state, file, tmp_path, ranks):
    other = controlnets.invent(pipeline.transformer, blocks=2, seed=2)
    other_file = controlnets.save(tmp_path / "other.safetensors", other)
    latents, report = ours(
        EncodedControl(file, random_hint(0), 0.5),
        EncodedControl(file, random_hint(1), 0.7, sigma_end=0.95),  # the sigmas are 1, 0.96 and 0.857
        EncodedControl(other_file, random_hint(2), -0.3, sigma_start=0.96, places=(0, 1)),
        ranks=ranks,
    )
    expected = theirs(
        Applied(state, PLACES, random_hint(0), 0.5),
        Applied(state, PLACES, random_hint(1), 0.7, range(2)),
        Applied(other, (0, 1), random_hint(2), -0.3, range(1, 3)),
    )
    assert difference(latents, expected) < 2e-4
    assert [control["steps"] for control in report["controls"]] == [[0, 1, 2], [0, 1], [1, 2]]


def with_references(checkpoint):
    """A keyframe with sound, and a video reference with sound: sound and pictures alternate among the conditions."""
    generator = torch.Generator().manual_seed(0)
    video, audio = (torch.randn(size, generator=generator) for size in ((1, 24, 2, 4, 4), (1, 32, 2, 9)))
    return replace(runs.conditioning(checkpoint, 131), references=(ReferenceLatent(video, audio),))


def test_conditions_pictures_get_a_hint_of_zeros_and_their_sound_no_skips(
    pools, checkpoint, pipeline, state, file, noise
):
    """diffusers is given our packed sequence, which other tests tie to its own."""
    conditioning = replace(with_references(checkpoint), video_condition_timestep=1.0)  # so that they get no noise
    h3 = runs.on(pools(3), checkpoint)
    with h3.session(runs.settled(h3, controls=[EncodedControl(file, random_hint())])) as session:
        velocity = latents_to_tokens(session.predict(conditioning, noise, 1.0))

    packing, x = Packing(conditioning, SHAPE), latents_to_tokens(noise)
    tags, is_clean = torch.zeros(2, len(packing), dtype=torch.long)
    tags[packing.text] = conditioning.tags
    inputs = {"text_indices": torch.tensor(packing.text), "encoder_hidden_states": conditioning.text[None]}
    for name, prefix, modality, tokens, values in (
        ("video", "", 0, packing.video, x.video),
        ("audio", "audio_", 2, packing.audio, x.audio),
    ):
        conditions = [condition for condition in packing.conditions if condition.modality == modality]
        indices = torch.tensor([*(token for condition in conditions for token in condition.tokens), *tokens])
        tags[indices], is_clean[indices[: -len(tokens)]] = modality, 1
        inputs[f"{name}_indices"] = indices
        inputs[f"{prefix}hidden_states"] = torch.cat([*(condition.values for condition in conditions), values])[None]
    inputs |= {"timestep": torch.tensor([0.0, 1.0]), "timestep_indices": is_clean, "token_tags": tags}
    with torch.no_grad(), controlnets.beside(pipeline.transformer, Applied(state, PLACES, random_hint())):
        video, audio = pipeline.transformer(**inputs, position_ids=packing.positions, return_dict=False)
    assert difference(velocity, (video[0, -len(x.video) :], audio[0, -len(x.audio) :])) < 2e-4


@pytest.mark.parametrize(
    ("inputs", "masking", "ranks"),
    [("video", "pre_norm", 1), ("mask source", "pre_norm", 1), ("video mask source", "post_norm", 3)],
)
def test_a_hint_is_made_from_frames_as_videox_fun_makes_it(
    ours, theirs, pipeline, state, tmp_path, inputs, masking, ranks
):
    generator = torch.Generator().manual_seed(0)
    video, source = torch.randint(256, (2, SHAPE.frames, SHAPE.height, SHAPE.width, 3), generator=generator) / 255
    mask = torch.zeros(SHAPE.frames, SHAPE.height, SHAPE.width, 1)
    mask[3:, 10:50, 24:70] = 1
    given = {name: x for name, x in {"video": video, "mask": mask, "source": source}.items() if name in inputs}
    file = controlnets.save(tmp_path / "union.safetensors", state, PLACES, inpaint_masked_pixel_mode=masking)

    latents, report = ours(Control(file, **given), ranks=ranks)
    hint = controlnets.hint(pipeline.vae, **given, post_norm=masking == "post_norm")
    assert difference(latents, theirs(Applied(state, PLACES, hint))) < 2e-4
    assert report["warnings"] == [] and report["seconds"]["hints"] > 0


@pytest.fixture(scope="module")
def on_layout(pools, checkpoint, file, lora):
    @functools.cache
    def sample(ranks, **layout):
        h3 = runs.on(pools(ranks), checkpoint, **layout)
        controls = [EncodedControl(file, random_hint(seed), 0.6) for seed in (0, 1)]
        return h3.sample(with_references(checkpoint), SHAPE, runs.settled(h3, steps=2, controls=controls, loras=[lora]))

    return sample


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {"ulysses": 2, "exchange": "input", "head_chunks": 2}),
        (4, {"ulysses": 4, "exchange": "qkv"}),  # some of its ranks hold no video
        (3, {"ring": 3, "shares": (1.0, 9.0, 2.0)}),
        (3, {"tensor": 3}),
        (4, {"ulysses": 2, "ring": 2}),
        (4, {"tensor": 2, "ulysses": 2}),
    ],
    ids=str,
)
def test_every_layout_matches_one_rank(on_layout, ranks, layout):
    assert difference(on_layout(ranks, **layout)[0], on_layout(1)[0]) < 1e-4


def test_a_lora_changes_the_timestep_embedding_that_it_reads_but_none_of_its_weights(
    ours, pipeline, state, file, lora, noise
):
    ours(EncodedControl(file, random_hint()))  # which leaves the modulation without the LoRA on the worker
    latents, _ = ours(EncodedControl(file, random_hint()), loras=[lora])
    plain = pipeline.transformer
    merged = copy.deepcopy(plain)
    changes = loras.differences(loras.invent(plain, loras.EVERY))
    merged.load_state_dict({name: x + changes.get(name, 0) for name, x in plain.state_dict().items()})
    pipeline.update_components(transformer=merged)
    try:
        with controlnets.beside(merged, Applied(state, PLACES, random_hint())):
            expected = reference.generate(pipeline, PROMPT, noise, STEPS, **SIZE)[0]
    finally:
        pipeline.update_components(transformer=plain)
    assert difference(latents, expected) < 2e-4


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_a_quantised_file_gives_what_its_dequantised_weights_give(ours, state, tmp_path, kind):
    quantised, plain = quantise.file(controlnets.in_comfyui_names(state), {f"control_{quantise.MAIN_LINEARS}": kind})
    results = [
        ours(EncodedControl(controlnets.save(tmp_path / name, tensors, PLACES), random_hint()), ranks=2)[0]
        for name, tensors in (("quantised.safetensors", quantised), ("plain.safetensors", plain))
    ]
    assert difference(*results) < 2e-4


@pytest.mark.parametrize("controlnet_is_pruned", [True, False])
def test_beside_a_pruned_transformer_it_matches_diffsynth(
    ours, theirs, pipeline, single_files, state, tmp_path, controlnet_is_pruned
):
    """The test model's embedding is 16 wide, so a pruned form that only rotates and shifts it loses nothing."""
    transformer = pipeline.transformer
    with torch.no_grad():
        curve = torch.nn.functional.silu(transformer.time_embedder(transformer.time_proj(torch.linspace(0, 1, 4097))))
    mean = curve.mean(0)
    basis = torch.linalg.svd(curve - mean, full_matrices=False).Vh[:12]

    def pruned(tensors):
        tensors = {name: x for name, x in tensors.items() if not name.startswith("time_embedder")}
        for name in [name for name in tensors if name.endswith("adaln_proj.linear.weight")]:
            bias = name.replace("weight", "bias")
            tensors[name], tensors[bias] = tensors[name] @ basis.T, tensors[bias] + tensors[name] @ mean
        return tensors

    table = {"adaln_t_table": (curve - mean) @ basis.T, "adaln_basis": basis, "adaln_mean": mean}
    dit = layouts.save(tmp_path / "minimax_h3_fl2va.safetensors", pruned(load_file(single_files["model"])) | table)
    native = controlnets.in_comfyui_names(state)
    file = controlnets.save(tmp_path / "union.safetensors", pruned(native) if controlnet_is_pruned else native, PLACES)
    latents, _ = ours(EncodedControl(file, random_hint()), model=open_checkpoint(dit, {}))
    assert difference(latents, theirs(Applied(state, PLACES, random_hint()))) < 2e-4


@pytest.fixture(scope="module")
def deep(pipeline, tmp_path_factory):
    """A transformer of 8 blocks, as diffusers' and as our checkpoint, and a ControlNet of 4 with its file."""
    config = {**pipeline.transformer.config, "num_layers": 8}
    transformer = reference.randomise(type(pipeline.transformer).from_config(config), torch.Generator().manual_seed(0))
    folder = tmp_path_factory.mktemp("deep")
    dit = layouts.save(folder / "minimax_h3_fl2va.safetensors", layouts.native_dit(transformer, "stacked"))
    state = controlnets.invent(transformer, blocks=4)
    return transformer, open_checkpoint(dit, {}), state, controlnets.save(folder / "union.safetensors", state)


@pytest.mark.parametrize(
    "cache",
    [CacheConfig(warmup=2, threshold=0.4, audio_check=False), CacheConfig(fn=3, bn=2, taylor_order=1, mask="11010101")],
    ids=["judged", "with a skip among the last blocks"],
)
def test_the_cache_treats_a_skip_as_part_of_its_block_as_cache_dit_does(ours, pipeline, deep, noise, cache):
    transformer, model, state, file = deep
    latents, report = ours(EncodedControl(file, random_hint()), ranks=2, model=model, steps=8, cache=cache)
    transformer = copy.deepcopy(transformer)
    with controlnets.beside(transformer, Applied(state, (0, 2, 4, 6), random_hint())):
        expected, skipped = reference.with_cache_dit(pipeline, transformer, cache, PROMPT, noise, 8, SHAPE)
    assert skipped and report["cached_steps"] == skipped
    assert difference(latents, expected) < 2e-4


@pytest.mark.parametrize(
    ("cache", "cached_steps"),
    [(CacheConfig(mask="11000001"), [2, 4, 5, 6]), (CacheConfig(method="spectrum", mask="11000001"), [2, 5, 6])],
    ids=["Cache-DiT", "Spectrum"],
)
def test_a_cache_starts_afresh_at_the_step_where_a_controlnet_ends(ours, file, cache, cached_steps):
    video = torch.zeros(1, SHAPE.height, SHAPE.width, 3)
    _, report = ours(Control(file, video, end=0.25), steps=8, cache=cache)
    assert report["controls"][0]["steps"] == [0, 1, 2]
    assert report["cached_steps"] == cached_steps


def test_offloading_its_blocks_changes_no_bit_and_they_go_last(pools, deep):
    _, model, _, file = deep
    controls = [EncodedControl(file, random_hint(seed)) for seed in (0, 1)]
    pool = pools(1)
    pool.unload()
    free, report = runs.sample(runs.on(pool, model), controls=controls)
    [everything] = pool.held
    assert report["streamed_blocks"] == [0]
    streamed = []
    for budget in (everything, everything // 8):
        bound, report = runs.sample(runs.on(pool, model, memory=budget), controls=controls)
        assert difference(bound, free) == 0 and pool.held[0] < budget
        streamed += report["streamed_blocks"]
    assert 0 < streamed[0] <= 8 and streamed[1] == 8 + 4

    runs.sample(runs.on(pool, model))
    assert pool.held[0] < 0.7 * everything, "a run without a ControlNet frees it"


def test_a_run_goes_on_with_its_controlnet_after_a_crash(pools, checkpoint, file):
    h3 = runs.on(pools(1), checkpoint)
    controls = [EncodedControl(file, random_hint())]

    def kill_the_worker(step):
        if step.index == 0:
            psutil.Process(pids(h3.pool)[0]).kill()

    undisturbed, _ = runs.sample(h3, controls=controls)
    latents, report = runs.sample(h3, controls=controls, on_step=kill_the_worker)
    assert report["restarts"] == 1 and difference(latents, undisturbed) == 0


def test_each_shape_of_a_session_gets_its_own_hint(pools, checkpoint, file):
    """One is a still with odd sides, and the other a length that the VAE cannot encode."""
    h3 = runs.on(pools(2), checkpoint)
    conditioning = h3.encode(PROMPT, {})
    video = torch.rand(30, 48, 80, 3, generator=torch.Generator().manual_seed(0))
    clips = [initial_noise(checkpoint.dit, ClipShape(80, 48, frames), 0) for frames in (1, 13)]

    def velocities(control, clips):
        with h3.session(runs.settled(h3, controls=[control])) as session:
            return tuple(session.predict(conditioning, x, 1.0) for x in clips)

    together = velocities(Control(file, video), clips)
    for frames, x, velocity in zip((1, 22), clips, together, strict=True):
        pixels = (video[:frames] * 255).round().byte()
        hint = h3.encode_video(pixels, mean=True)[:, :, : x.video.shape[2]]
        assert difference(velocity, *velocities(EncodedControl(file, hint), [x])) == 0
