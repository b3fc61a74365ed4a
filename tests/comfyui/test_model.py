"""Use H3 as MODEL on two workers against ComfyUI's own loader, under the same stock nodes."""

import pytest
import torch

from support import comfyui_path, difference, reference
from support.workers import eventually

OMNIREF = "fasth3_omniref_8step_pruned_int8_convrot.safetensors"


def ksampler(graphs, model, **changes):
    inputs = {"seed": 7, "steps": 3, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    inputs |= {"positive": graphs.text(), "negative": graphs.text(1, 11), "latent_image": graphs.empty()}
    return graphs.KSampler(model=model, **inputs | changes)


def stock_lora(graphs, model, name, strength=0.7):
    return graphs.LoraLoaderModelOnly(model=model, lora_name=name, strength_model=strength)


@pytest.mark.parametrize("sampler", ["euler", "res_multistep", "euler_ancestral", "dpm_2"])
def test_a_stock_sampler_gives_the_stock_loaders_latents_with_a_lora_and_other_shifts(graphs, lora, sampler):
    results = []
    for model in graphs.models():
        patched = stock_lora(graphs, model, lora.path.name)
        shifted = graphs.MiniMaxH3SigmaShift(model=patched, shift_video=10, shift_audio=6)
        results += [graphs.custom(own, graphs.simple(own), sampler) for own in (model, patched, shifted)]
    values = graphs.values(*results)
    assert difference(tuple(values[:3]), tuple(values[3:])) < 1e-3
    assert min(difference(values[3], values[4]), difference(values[4], values[5])) > 0.1


def test_ksampler_with_a_negative_prompt_keyframes_and_another_scheduler(graphs):
    picture = graphs.LoadImage(image="example.png")
    conditions = graphs.H3PoolKeyframe(
        image=picture, frame=-1, conditions=graphs.H3PoolKeyframe(image=picture, frame=0)
    )
    text = graphs.H3PoolTextEncode(h3=graphs.h3(), prompt="Cats", width=96, height=64, frames=22, conditions=conditions)
    given = {"positive": text, "latent_image": [text[0], 1], "cfg": 2.0, "scheduler": "beta"}
    assert difference(*graphs.values(*(ksampler(graphs, model, **given) for model in graphs.models()))) < 1e-3


def test_stacked_and_partial_patches_reach_the_workers_and_their_files_go_with_them(comfy, graphs, lora):
    def patched(model):
        for strength in (0.3, 0.3, -0.2):
            model = stock_lora(graphs, model, lora.path.name, strength)
        return ksampler(graphs, model), ksampler(graphs, graphs.TestPatchModel(model=model, how="slice", path=""))

    native, native_sliced, ours, sliced = graphs.values(*(own for model in graphs.models() for own in patched(model)))
    assert difference((native, native_sliced), (ours, sliced)) < 1e-3 and difference(ours, sliced) > 0.01
    assert list(comfy.base.glob("tmp/*/from-comfyui-*"))
    comfy.call("/free", {"free_memory": True})
    assert eventually(lambda: not list(comfy.base.glob("tmp/*/from-comfyui-*")))


def test_a_masked_latent_is_blended_as_the_host_does_it(graphs):
    generator = torch.Generator().manual_seed(0)
    samples = [torch.randn(size, generator=generator) for size in ((1, 24, 7, 4, 6), (1, 32, 2, 37))]
    masks = [torch.rand(size, generator=generator).round() for size in ((1, 1, 7, 4, 6), (1, 1, 2, 37))]
    latent = graphs.TestLoadLatent(path=graphs.file({"samples": samples, "noise_mask": masks}))
    native, ours = graphs.values(*(ksampler(graphs, own, latent_image=latent, denoise=0.8) for own in graphs.models()))
    assert difference(native, ours) < 1e-3 and difference(ours[0] * (1 - masks[0]), samples[0] * (1 - masks[0])) < 1e-5


def test_masks_passed_into_the_model_set_each_rows_time(comfy, graphs, pipeline):
    generator = torch.Generator().manual_seed(0)
    masks = [torch.randint(0, 5, size, generator=generator) / 4 for size in ((1, 1, 7, 4, 6), (1, 1, 2, 37))]
    rows, path = (torch.nn.functional.max_pool2d(masks[0][0], 2).flatten(), masks[1].flatten()), graphs.file(masks)
    model = graphs.MiniMaxH3SigmaShift(model=graphs.models()[1], shift_video=3, shift_audio=3)
    text = graphs.H3PoolTextEncode(h3=graphs.h3(), prompt="Cats", width=96, height=64, frames=22)
    model = graphs.TestPatchModel(model=model, how="one call", path=path)
    graphs.values(graphs.custom(model, graphs.ManualSigmas(sigmas="0.6, 0"), conditioning=text))
    x, denoised = torch.load(f"{path} seen")
    velocity = reference.at_row_times(pipeline, x, (0.6, 0.6), rows)[1]
    scaled = max(
        difference(got, own + 0.6 * m * v) for got, own, v, m in zip(denoised, x, velocity, masks, strict=True)
    )
    plain = max(difference(got, own + 0.6 * v) for got, own, v in zip(denoised, x, velocity, strict=True))
    assert min(scaled, plain) < 1e-4  # the newest hosts scale the velocity by the mask afterwards


def test_the_cache_serves_each_prompt_apart_and_refuses_what_would_confuse_it(graphs):
    h3 = graphs.H3PoolCacheDiT(h3=graphs.h3(), fn=1, bn=0, warmup=1, mask="11010")
    model = graphs.H3PoolModel(h3=h3)
    # At cfg 0 only the negative prompt counts, but both are computed.
    both = ksampler(graphs, model, steps=5, cfg=0.0)
    alone = [ksampler(graphs, own, steps=5, positive=graphs.text(1, 11)) for own in (model, graphs.models()[1])]
    both, alone, uncached = graphs.values(both, *alone)
    assert difference(both, alone) < 1e-5 and difference(alone, uncached) > 0.01 and "□" in graphs.job.texts[h3[0]]
    assert "once a step" in graphs.error(ksampler(graphs, model, steps=5, sampler_name="heun"))
    stacked = graphs.EasyCache(model=model, reuse_threshold=0.2, start_percent=0.1, end_percent=0.9, verbose=False)
    assert "cannot be stacked" in graphs.error(ksampler(graphs, stacked, steps=5))


def test_the_cache_serves_each_clip_of_a_batch_apart(graphs):
    model = graphs.H3PoolModel(h3=graphs.H3PoolCacheDiT(h3=graphs.h3(), fn=1, bn=0, warmup=1, mask="11010"))
    generator = torch.Generator().manual_seed(0)
    both = [torch.randn(size, generator=generator) for size in ((2, 24, 7, 4, 6), (2, 32, 2, 37))]
    latents = [
        graphs.TestLoadLatent(path=graphs.file({"samples": samples})) for samples in (both, [x[1:] for x in both])
    ]
    sigmas = graphs.ManualSigmas(sigmas="0.9, 0.8, 0.6, 0.4, 0.2, 0")
    batch, alone = graphs.values(*(graphs.custom(model, sigmas, latent=latent, noise=False) for latent in latents))
    assert difference(tuple(x[1:] for x in batch), alone) < 1e-5


def test_a_pdd_model_runs_on_the_stock_templates_settings_and_on_no_others(graphs):
    h3 = graphs.h3(model=OMNIREF)
    model = graphs.H3PoolModel(h3=h3)
    equal = graphs.H3PoolSampler(h3=h3, conditioning=graphs.text(), latent=graphs.empty(), seed=7)
    stock, ours = graphs.values(ksampler(graphs, model, steps=8), equal)
    # ComfyUI starts at sigma 1 and not 0.999, and 0.30 only approximates the sound.
    assert (stock[0] - ours[0]).norm() < 0.2 * ours[0].norm()
    assert "its own 8 steps only" in graphs.error(ksampler(graphs, model, steps=20))
    assert "only under Euler" in graphs.error(ksampler(graphs, model, steps=8, sampler_name="res_multistep"))


@pytest.mark.parametrize(
    ("how", "named"),
    [
        ("block", "my_block_patch"),
        ("layer", "blocks.0.mlp"),
        ("option", "my_option"),
        ("reach", "transformer's blocks"),
    ],
)
def test_a_patch_inside_the_transformer_is_refused_by_name(graphs, how, named):
    assert named in graphs.error(ksampler(graphs, graphs.TestPatchModel(model=graphs.models()[1], how=how, path="")))


def test_stock_nodes_that_cannot_be_honoured_are_refused_by_name(comfy, graphs, lora):
    (native, model), layer = graphs.models(), "diffusion_model.blocks.0.mlp.fc2"
    halves = {f"{layer}.lora_up.weight": torch.ones(64, 2), f"{layer}.lora_down.weight": torch.ones(2, 192)}
    files = {
        "'oft'": {f"{layer}.oft_blocks": torch.ones(4, 16, 16)},
        "A LoRA from ComfyUI's loader does not fit": halves | {f"{layer}.lora_up.weight": torch.ones(63, 2)},
    }
    for index, (named, tensors) in enumerate(files.items()):
        name = comfy.add_lora(f"odd {index}.safetensors", tensors)
        assert named in graphs.error(ksampler(graphs, stock_lora(graphs, model, name)))
    bypassed = graphs.LoraLoaderBypassModelOnly(model=model, lora_name=lora.path.name, strength_model=1)
    patched = {
        "merge": graphs.ModelMergeSimple(model1=model, model2=native, ratio=0.5),
        "compute precision": graphs.ModelComputeDtype(model=model, dtype="bf16"),
        "reaches for": bypassed,
    }
    for named, own in patched.items():
        assert named in graphs.error(ksampler(graphs, own))


def test_a_changed_host_is_reported_and_the_other_nodes_keep_working(comfy, graphs):
    def change(sign):
        comfy.run({"change": {"class_type": "TestChangeHost", "inputs": {"sign": sign}}})

    change(-1)
    try:
        h3 = graphs.h3(ulysses=2)
        assert "This version of ComfyUI" in graphs.error(ksampler(graphs, graphs.H3PoolModel(h3=h3)))
        graphs.values(graphs.H3PoolSampler(h3=h3, conditioning=graphs.text(), latent=graphs.empty(), seed=1, steps=1))
    finally:
        change(1)


def random_latent(graphs, video, audio, mask=False):
    generator = torch.Generator().manual_seed(0)
    latent = {"samples": [torch.randn(size, generator=generator) for size in (video, audio)]}
    if mask:
        sizes = (1, 1, *video[2:]), (1, 1, *audio[2:])
        latent["noise_mask"] = [torch.rand(size, generator=generator).round() for size in sizes]
    return graphs.TestLoadLatent(path=graphs.file(latent))


@pytest.mark.parametrize(
    ("video", "audio"),
    [((1, 3, 5), 2), ((4, 5, 4), 1), ((7, 4, 6), 61)],
    ids=["a still with odd sides", "four latent frames and hardly any sound", "more sound than video"],
)
def test_any_latent_that_comfyuis_transformer_takes_gives_its_result(graphs, video, audio):
    latent = random_latent(graphs, (1, 24, *video), (1, 32, 2, audio), mask=True)
    results = (ksampler(graphs, own, latent_image=latent, denoise=0.8) for own in graphs.models())
    assert difference(*graphs.values(*results)) < 1e-3


def with_guides(graphs, *frames):
    generator = torch.Generator().manual_seed(0)
    guides = [{"resolved_frame_index": at, "latent": torch.randn(1, 24, 1, 4, 6, generator=generator)} for at in frames]
    states = torch.randn(1, 7, 48, generator=generator)
    return graphs.TestLoadConditioning(path=graphs.file([[states, {"minimax_keyframes": guides}]]))


def test_guides_between_frames_and_before_the_clip_give_comfyuis_result(graphs, newer_host):
    guided = with_guides(graphs, -3, 6.6)
    assert difference(*graphs.values(*(ksampler(graphs, own, positive=guided) for own in graphs.models()))) < 1e-3


def test_a_guides_position_is_not_rounded(graphs):
    model = graphs.models()[1]
    low, between, high = graphs.values(
        *(ksampler(graphs, model, positive=with_guides(graphs, at)) for at in (6, 6.5, 7))
    )
    assert min(difference(between, low), difference(between, high)) > 1e-3


def test_context_windows_give_the_stock_loaders_latents_and_each_has_a_cache_of_its_own(graphs):
    def in_windows(model, latent):
        windowed = graphs.TestPatchModel(model=model, how="windows", path="")
        return graphs.custom(windowed, graphs.ManualSigmas(sigmas="0.9, 0.8, 0.6, 0.4, 0.2, 0"), latent=latent)

    latent = random_latent(graphs, (1, 24, 6, 4, 6), (1, 32, 2, 30))
    cached = graphs.H3PoolModel(h3=graphs.H3PoolCacheDiT(h3=graphs.h3(), fn=1, bn=0, warmup=1, mask="11110"))
    native, ours, with_cache = graphs.values(*(in_windows(model, latent) for model in (*graphs.models(), cached)))
    assert difference(native, ours) < 1e-3 and 1e-3 < difference(ours, with_cache) < 1


def test_comfyuis_own_context_windows_are_refused_by_name_where_it_cannot_cut_h3s_latents(graphs):
    if b"context_window_modality_dims" in (comfyui_path() / "comfy" / "model_base.py").read_bytes():
        pytest.skip("this ComfyUI can cut them")
    settings = {"context_length": 4, "context_overlap": 1, "context_schedule": "standard_static", "context_stride": 1}
    settings |= {"closed_loop": False, "fuse_method": "pyramid", "dim": 2, "freenoise": False}
    settings |= {"cond_retain_index_list": "", "split_conds_to_windows": False}
    settings |= {"latent_retain_index_list": "", "causal_window_fix": False}
    windowed = graphs.ContextWindowsManual(model=graphs.models()[1], **settings)
    assert "remove the Context Windows node" in graphs.error(ksampler(graphs, windowed))


def test_what_comfyui_loads_during_a_run_leaves_the_workers_loaded_and_free_memory_working(comfy, graphs, single_files):
    def held():
        return sum(worker["weights"] for worker in comfy.call("/h3_pool/status")["workers"])

    model = graphs.TestPatchModel(model=graphs.models()[1], how="hint", path="")
    vae = graphs.H3PoolVAELoader(vae_name=single_files["video_vae"].name)
    crowded, previewed = graphs.TestPatchModel(model=model, how="crowd", path=""), graphs.TestDecodeAtEachStep
    [expected] = graphs.values(ksampler(graphs, model))
    workers = comfy.workers()
    for busy in (previewed(model=model, vae=vae), crowded):
        assert difference(expected, *graphs.values(ksampler(graphs, busy))) == 0
    assert comfy.workers() == workers and held() > 0
    comfy.call("/free", {"unload_models": True})
    assert eventually(lambda: held() == 0)
