"""GGUF files against the `gguf` package's own dequantised weights. test_formats.py runs whole transformers."""

import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from h3_core import H3Error, Keyframe
from h3_core.architecture import Part
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.weights.comfy_folders import find_set
from h3_core.weights.component import open_component
from h3_core.weights.files import read_weights
from h3_core.weights.key_maps import NAMINGS
from h3_core.weights.loader import Weights
from h3_core.weights.quant.markers import take_schemes
from h3_core.weights.safetensors_file import Mapper
from support import gguf_files, layouts, runs
from support.formula import relative_error

ON_DEVICE = ["Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0", "IQ4_XS", "IQ4_NL", "Q3_K", "Q2_K"]
WEIGHT, X = (torch.randn(size, generator=torch.Generator().manual_seed(0)) for size in ((40, 768), (5, 768)))
PATCHES = "visual.patch_embed.proj.weight"
DEEPSTACK_BLOCKS = (8, 16, 24)


class OneLayer:
    def __init__(self, path):
        self.tensors = read_weights(path).tensors
        self.schemes = take_schemes(path, self.tensors, {}, NAMINGS[0])

    def read(self, name, shape):
        assert self.tensors[name].shape == shape
        return Mapper().view(self.tensors[name])


@pytest.mark.parametrize("kind", [*ON_DEVICE, "IQ3_S"])
def test_each_type_stays_packed_and_means_what_the_package_says_at_any_cut(monkeypatch, tmp_path, kind):
    plain = gguf_files.write(tmp_path / "a.gguf", {"a.weight": WEIGHT}, {".*": kind})["a.weight"]
    weights = Weights(OneLayer(tmp_path / "a.gguf"), torch.device("cpu"), torch.float32)
    monkeypatch.setattr("h3_core.weights.quant.linear.SLAB_VALUES", 2 * 768)
    if kind in ON_DEVICE:
        monkeypatch.delattr("gguf.dequantize")
    layer, rows = weights.matrix("a", 768, 40), torch.tensor([39, 2, 2, 17])
    assert layer.codes.nbytes < (tmp_path / "a.gguf").stat().st_size
    assert relative_error(layer.dense(), plain) < 1e-6 and relative_error(layer.dense(rows), plain[rows]) < 1e-6
    shards = [
        weights.linear("a", 768, 40, rows=range(3, 30), columns=range(*cut))(X[:, slice(*cut)])
        for cut in ((0, 300), (300, 768))
    ]
    assert relative_error(sum(shards), F.linear(X, plain[3:30])) < 1e-5


def write_transformer(single_files, path, kind="Q4_0", describe=lambda writer: None):
    return gguf_files.write(path, load_file(single_files["model"]), {r".*out_proj\.weight": kind}, "wan", describe)


def test_a_type_that_only_the_cpu_can_dequantise_gets_a_warning(single_files, tmp_path):
    for kind in ("Q4_K", "IQ3_S"):
        write_transformer(single_files, tmp_path / f"{kind}.gguf", kind)
    assert not open_checkpoint(tmp_path / "Q4_K.gguf", {}).notices
    [notice] = open_checkpoint(tmp_path / "IQ3_S.gguf", {}).notices
    assert "IQ3_S layers, which are dequantised on the CPU" in notice


def test_without_the_package_the_error_says_what_to_install(single_files, tmp_path, monkeypatch):
    write_transformer(single_files, tmp_path / "a.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(H3Error, match="pip install gguf"):
        open_checkpoint(tmp_path / "a.gguf", {})


def test_only_a_truncated_file_is_to_be_downloaded_again(single_files, tmp_path):
    write_transformer(single_files, tmp_path / "a.gguf")
    data = (tmp_path / "a.gguf").read_bytes()
    for length in (6, 200, len(data) - 40):
        (tmp_path / f"{length}.gguf").write_bytes(data[:length])
        with pytest.raises(H3Error, match=r"is cut short.*Download it again"):
            open_checkpoint(tmp_path / f"{length}.gguf", {})
    (tmp_path / "newer.gguf").write_bytes(data[:4] + b"\x09" + data[5:])
    with pytest.raises(H3Error, match=r"does not understand.*Update that package"):
        open_checkpoint(tmp_path / "newer.gguf", {})


def test_a_split_file_needs_all_its_pieces(single_files, tmp_path):
    tensors = list(load_file(single_files["model"]).items())
    first, second = (tmp_path / f"h3-0000{index}-of-00002.gguf" for index in (1, 2))
    gguf_files.write(first, dict(tensors[::2]), {})
    with pytest.raises(H3Error, match=r"h3-00002-of-00002\.gguf is missing"):
        open_checkpoint(first, {})
    gguf_files.write(second, dict(tensors[1::2]), {})
    ours, whole = (open_checkpoint(path, {}).components[Part.DIT] for path in (first, single_files["model"]))
    assert ours.digest == whole.digest


def test_a_models_folder_takes_a_gguf_file_only_where_it_has_no_other(single_files, tmp_path):
    folder = tmp_path / "diffusion_models"
    write_transformer(single_files, folder / "minimax_h3_fl2va-Q4_0.gguf")
    assert open_checkpoint(tmp_path, {}).components[Part.DIT].path.suffix == ".gguf"
    shutil.copy(single_files["model"], folder)
    assert open_checkpoint(tmp_path, {}).components[Part.DIT].path.suffix == ".safetensors"


def write_as_llama_cpp(tensors, language_file, vision_file, rope_theta=5e6, deepstack_blocks=DEEPSTACK_BLOCKS):
    """Returns the plain tensors, under ComfyUI's names."""

    def describe_language(writer):
        writer.add_rope_freq_base(rope_theta)
        writer.add_rope_dimension_sections([24, 20, 20, 0])
        writer.add_token_list([f"token {index}" for index in range(2000)])
        writer.add_token_types([1] * 2000)

    def describe_vision(writer):
        writer.add_vision_head_count(16)
        writer.add_vision_is_deepstack_layers([block in deepstack_blocks for block in range(27)])

    names = {name: gguf_files.llama_cpp_name(name, deepstack_blocks) for name in tensors}
    language = {names[name]: x for name, x in tensors.items() if name.startswith("model.")}
    language |= {"output_norm.weight": torch.ones(48), "blk.50.attn_norm.weight": torch.ones(48)}
    vision = {names[name]: x for name, x in tensors.items() if name.startswith("visual.")}
    vision["v.patch_embd.weight"], vision["v.patch_embd.weight.1"] = tensors[PATCHES].unbind(2)
    types = {r".*attn_output\.weight": "Q4_K", r".*(attn_q|token_embd)\.weight": "Q8_0"}
    plain = gguf_files.write(language_file, language, types, "qwen3vl", describe_language)
    plain |= gguf_files.write(vision_file, vision, {r".*(attn_qkv|fc1)\.weight": "Q8_0"}, "clip", describe_vision)
    return {name: x if name == PATCHES else plain[names[name]] for name, x in tensors.items()}


def write_as_one_file(tensors, path, _):
    """With ComfyUI's names, and the patch embedding folded to four axes."""
    folded = tensors | {PATCHES: tensors[PATCHES].flatten(0, 1)}
    types = {r".*o_proj\.weight": "Q6_K", r"visual.*linear_fc2\.weight": "Q4_0"}
    return gguf_files.write(path, folded, types, "qwen3vl") | {PATCHES: tensors[PATCHES]}


@pytest.mark.parametrize("write", [write_as_llama_cpp, write_as_one_file])
def test_a_text_encoder_gives_the_clip_of_its_dequantised_twin(pools, diffusers_folder, single_files, tmp_path, write):
    path = tmp_path / "Qwen3VL-32B-Instruct-Q4_K_M.gguf"
    plain = write(load_file(single_files["text_encoder"]), path, tmp_path / "mmproj-Qwen3VL-32B-Instruct-Q8_0.gguf")
    request = {"width": 64, "height": 64, "frames": 5, "steps": 1, "conditions": [Keyframe(torch.rand(8, 8))]}
    latents = []
    for file in (path, layouts.save(tmp_path / "plain.safetensors", plain)):
        checkpoint = open_checkpoint(diffusers_folder, {Part.TEXT_ENCODER: file})
        assert not checkpoint.notices
        latents.append(runs.on(pools(1), checkpoint).generate("A cat", **request).latents.video)
    assert relative_error(*latents) < 1e-5


def test_a_models_folder_says_why_it_passed_over_a_gguf_encoder(single_files, tmp_path, monkeypatch, caplog):
    (tmp_path / "diffusion_models").mkdir()
    shutil.copy(single_files["model"], tmp_path / "diffusion_models")
    write_as_one_file(load_file(single_files["text_encoder"]), tmp_path / "text_encoders" / "Qwen3VL-Q6_K.gguf", None)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gguf", None)
        assert Part.TEXT_ENCODER not in open_checkpoint(tmp_path, {}).components
    assert "Qwen3VL-Q6_K.gguf is a GGUF file" in caplog.text and "pip install gguf" in caplog.text
    assert Part.TEXT_ENCODER in open_checkpoint(tmp_path, {}).components


def test_a_truncated_vision_file_is_named_only_if_it_may_be_the_one_that_is_meant(single_files, tmp_path):
    path, vision = tmp_path / "Qwen3VL-32B-Q4_K_M.gguf", tmp_path / "mmproj-Qwen3VL-32B-Q8_0.gguf"
    write_as_llama_cpp(load_file(single_files["text_encoder"]), path, vision)
    half = vision.read_bytes()[:1000]
    (tmp_path / "mmproj-gemma-3-F16.gguf").write_bytes(half)
    assert not open_component(Part.TEXT_ENCODER, path).notices
    (tmp_path / "mmproj-Qwen3VL-32B-F16.gguf").write_bytes(half)
    [notice] = open_component(Part.TEXT_ENCODER, path).notices
    assert "mmproj-Qwen3VL-32B-F16.gguf is cut short" in notice
    vision.write_bytes(half)
    with pytest.raises(H3Error, match=r"Q8_0\.gguf is cut short"):
        open_component(Part.TEXT_ENCODER, path)
    vision.write_text("<html>Not found</html>")
    with pytest.raises(H3Error, match=r"Q8_0\.gguf is a web page"):
        open_component(Part.TEXT_ENCODER, path)


def test_other_models_files_in_a_models_folder_do_not_hide_h3s(single_files, tmp_path):
    (tmp_path / "diffusion_models").mkdir()
    shutil.copy(single_files["model"], tmp_path / "diffusion_models")
    (tmp_path / "diffusion_models" / "._minimax_h3_fl2va.safetensors").write_bytes(bytes(4096))
    smaller = load_file(single_files["text_encoder"])
    layouts.save(tmp_path / "text_encoders" / "qwen3vl_8b.safetensors", smaller)
    ours = tmp_path / "text_encoders" / "qwen3vl_32b.gguf"
    write_as_one_file(smaller | {"model.layers.0.input_layernorm.weight": torch.ones(5120)}, ours, None)
    assert find_set(tmp_path, "auto", ())[Part.TEXT_ENCODER] == ours


def test_the_vision_file_is_chosen_by_its_width_its_name_and_its_precision(single_files, tmp_path):
    path, vision = tmp_path / "Qwen3-VL-32B-Instruct-Q4_K_M.gguf", tmp_path / "vision.bin"
    write_as_llama_cpp(load_file(single_files["text_encoder"]), path, vision, 1e4, (1, 2, 5))
    narrow = {"v.deepstack.8.fc2.bias": torch.ones(7)}
    gguf_files.write(tmp_path / "mmproj-Qwen3-VL-32B-Instruct-other-width.gguf", narrow, {}, "clip")
    with pytest.raises(H3Error, match="put the mmproj GGUF file"):
        open_component(Part.TEXT_ENCODER, path)
    for name, is_guess in (
        ("mmproj-Qwen3VL-32B-Thinking-F16.gguf", True),
        ("mmproj-Qwen3VL-32B-Instruct-Q8_0.gguf", False),
        ("mmproj-Qwen3VL-32B-Instruct-F16.gguf", False),
    ):
        vision.write_bytes(vision.read_bytes() + bytes(32))  # a larger file passes for a more precise one
        shutil.copy(vision, tmp_path / name)
        encoder = open_component(Part.TEXT_ENCODER, path)
        assert {file.name for file in encoder.stamps} == {path.name, name} and bool(encoder.notices) == is_guess
    assert (encoder.config.rope_theta, encoder.config.deepstack_blocks) == (1e4, (1, 2, 5))
    with pytest.raises(H3Error, match="holds only a vision tower"):
        open_component(Part.TEXT_ENCODER, tmp_path / name)
