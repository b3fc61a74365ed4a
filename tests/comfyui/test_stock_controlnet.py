"""Apply MiniMax H3 Fun ControlNet on our MODEL, against diffusers with diffsynth's ControlNet beside it."""

import pytest
import torch

from h3_core.geometry import ClipShape
from h3_core.sampling.noise import initial_noise
from support import controlnets, difference, reference

SHAPE = ClipShape(96, 64, 22)
SHIFT = 5.0  # for both streams, so that every ComfyUI version steps the sound exactly
SIGMAS = [SHIFT * u / (1 + (SHIFT - 1) * u) for u in (1, 0.75, 0.5, 0.25, 0)]
PLACES = (0, 2)
ENCODED = "A ControlNet encoded its hint."


@pytest.fixture(scope="module")
def networks(comfy, pipeline, tmp_path_factory):
    """Two ControlNets of one shape by the name that loads each. Only the first is in ComfyUI's folder."""
    states = [controlnets.invent(pipeline.transformer, len(PLACES), seed) for seed in range(3)]
    tensors = [controlnets.in_comfyui_names(state) for state in states]
    comfy.add_model("model_patches", "a lookalike.safetensors", tensors[2])
    listed = comfy.add_model("model_patches", "union.safetensors", tensors[0], {"control_blocks_places": "[0, 2]"})
    elsewhere = controlnets.save(tmp_path_factory.mktemp("elsewhere") / "union.safetensors", tensors[1], PLACES)
    return {listed: states[0], str(elsewhere): states[1]}


@pytest.fixture
def model(graphs, single_files):
    loaded = graphs.H3PoolUNETLoader(unet_name=single_files["model"].name, weight_dtype="default", devices="cpu,cpu")
    return graphs.MiniMaxH3SigmaShift(model=loaded, shift_video=SHIFT, shift_audio=SHIFT)


def video(seed):
    return torch.rand(SHAPE.frames, SHAPE.height, SHAPE.width, 3, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def controlled(graphs, single_files):
    def apply(model, name, seed=0, strength=1.0, start=0.0, end=1.0):
        return graphs.TestFunControlNetApply(
            model=model,
            model_patch=graphs.TestFunControlLoader(name=name),
            vae=graphs.H3PoolVAELoader(vae_name=single_files["video_vae"].name),
            control_video=graphs.TestLoadAnything(path=graphs.file(video(seed))),
            strength=strength,
            start_percent=start,
            end_percent=end,
        )

    return apply


def sampled(graphs, model, sigmas=SIGMAS, **options):
    return graphs.custom(model, graphs.ManualSigmas(sigmas=", ".join(f"{sigma:.9f}" for sigma in sigmas)), **options)


def test_two_stacked_controlnets_with_their_strengths_and_ranges_match_diffsynth(
    comfy, graphs, model, controlled, networks, pipeline, checkpoint, single_files, monkeypatch
):
    (listed, first), (elsewhere, second) = networks.items()
    stacked = controlled(controlled(model, listed, 0, strength=0.7, end=0.6), elsewhere, 1, strength=1.2, start=0.4)
    clip = graphs.H3PoolCLIPLoader(clip_name=single_files["text_encoder"].name, type="minimax")
    [latents] = graphs.values(sampled(graphs, stacked, conditioning=graphs.CLIPTextEncode(clip=clip, text="Cats")))

    applied = (
        controlnets.Applied(first, PLACES, controlnets.hint(pipeline.vae, video(0)), 0.7, range(3)),
        controlnets.Applied(second, PLACES, controlnets.hint(pipeline.vae, video(1)), 1.2, range(2, 4)),
    )
    for scheduler in (pipeline.scheduler, pipeline.audio_scheduler):
        monkeypatch.setattr(
            scheduler, "set_timesteps", lambda *_, own=scheduler.set_timesteps, **__: own(sigmas=SIGMAS)
        )
    with controlnets.beside(pipeline.transformer, *applied):
        expected = reference.generate(pipeline, "Cats", initial_noise(checkpoint.dit, SHAPE, 7), 4, 96, 64, 22)[0]
    assert difference(latents, expected) < 2e-4
    assert len(list(comfy.base.glob("tmp/*/controlnet-*"))) == 1  # the listed one is read in place


def test_comfyui_never_loads_the_controlnet_and_a_second_run_keeps_its_hint(comfy, graphs, model, controlled, networks):
    patched, encoded = controlled(model, "union.safetensors", seed=2), comfy.log().count(ENCODED)
    graphs.values(sampled(graphs, patched, [1, 0]))
    graphs.values(sampled(graphs, patched, [0.9, 0]))
    assert comfy.log().count(ENCODED) == encoded + 1 and "Requested to load FunControl" not in comfy.log()


def test_each_clip_of_a_batch_follows_the_control(graphs, model, controlled, networks):
    generator = torch.Generator().manual_seed(0)
    both = [torch.randn(size, generator=generator) for size in ((2, 24, 7, 4, 6), (2, 32, 2, 37))]
    batch, last = (graphs.TestLoadLatent(path=graphs.file({"samples": x})) for x in (both, [x[1:] for x in both]))
    patched = controlled(model, "union.safetensors")
    runs = (patched, batch), (patched, last), (model, last)
    batch, last, free = graphs.values(*(sampled(graphs, own, [0.5, 0], latent=x, noise=False) for own, x in runs))
    assert difference(tuple(x[1:] for x in batch), last) < 1e-5 and difference(last, free) > 0.01


def test_it_combines_with_the_sparse_node_in_either_order_but_not_with_windows(graphs, model, controlled, networks):
    def sparse(model):
        settings = {"selection": "sol-attn", "selection.tau": 1.3, "start_percent": 0, "end_percent": 1}
        settings |= {"dense_blocks": "", "min_tokens": 0, "extra_tokens": 0, "sink_conditioning": "off"}
        return graphs.BlockSparseAttention(model=model, **settings)

    patched = controlled(model, "union.safetensors")
    models = sparse(patched), controlled(sparse(model), "union.safetensors"), sparse(model)
    sparse_last, control_last, free = graphs.values(*(sampled(graphs, own, [1, 0]) for own in models))
    assert difference(sparse_last, control_last) == 0 and difference(sparse_last, free) > 0.01
    windowed = graphs.TestPatchModel(model=patched, how="windows", path="")
    assert "a ControlNet together with context windows" in graphs.error(sampled(graphs, windowed))
