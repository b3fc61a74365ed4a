import pytest
import torch
from transformers import AutoTokenizer

from h3_core import H3Error
from h3_core.architecture import Part
from h3_core.model.text_encoder.qwen3_vl import TextEncoder
from h3_core.model.text_encoder.tokenizer import Tokenizer
from h3_core.weights.loader import OnDisk, Weights
from support import comfyui_path, shared

TEXTS = [
    "She says <d>[English] Hi!</d>.",
    "<|lyrics_start|>啦啦 la<|lyrics_end|><|cutoff|>",
    "<|caption_start|> é\n<|caption_end|>",
]


@pytest.fixture(scope="module")
def comfyuis():
    return Tokenizer(comfyui_path() / "comfy" / "text_encoders" / "qwen25_tokenizer")


def test_the_seven_added_tokens_have_their_published_ids(comfyuis):
    text = "<d></d><|cutoff|><|lyrics_start|><|lyrics_end|><|caption_start|><|caption_end|>"
    assert comfyuis.ids(text) == list(range(151669, 151676))


def test_comfyuis_vocabulary_and_the_official_folder_give_the_official_ids(comfyuis):
    folder = shared("h3-release/tokenizer")
    official, ours = AutoTokenizer.from_pretrained(folder), Tokenizer(folder)
    for text in TEXTS:
        assert comfyuis.ids(text) == ours.ids(text) == official(text, add_special_tokens=False)["input_ids"]


def test_an_empty_prompt_is_the_padding_token(comfyuis):
    assert comfyuis.present("", []) == ([151643], [1])


def test_a_damaged_tokenizer_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text("<html>")
    with pytest.raises(H3Error, match="tokenizer folder again"):
        Tokenizer(tmp_path)


def test_one_layer_is_loaded_at_a_time_and_none_after_the_fiftieth(checkpoint, comfyuis):
    component, loaded = checkpoint.components[Part.TEXT_ENCODER], []
    conditioner = TextEncoder(
        component.config, Weights(OnDisk(component), torch.device("cpu"), torch.float32), comfyuis
    )
    layers = conditioner.model.language_model.layers
    for layer in layers:
        layer.mlp.register_forward_hook(
            lambda *_: loaded.append(
                [index for index, other in enumerate(layers) if not other.mlp.up_proj.weight.is_meta]
            )
        )
    conditioner("A cat", [torch.zeros(32, 32, 3, dtype=torch.uint8)])
    assert loaded == [[index] for index in range(50)]
    assert all(parameter.is_meta for parameter in conditioner.model.parameters())
    assert not [name for name in component.tensors if ".layers.50." in name or "lm_head" in name]
