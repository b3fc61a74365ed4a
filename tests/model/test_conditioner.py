import pytest
import torch
from transformers import AutoTokenizer

from h3_core import H3Error
from h3_core.architecture import Part
from h3_core.model.text_encoder.language_model import offloaded_layers
from h3_core.model.text_encoder.qwen3_vl import TextEncoder, resident_vision_tower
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


def test_no_layer_after_the_fiftieth_is_read(checkpoint):
    names = checkpoint.components[Part.TEXT_ENCODER].tensors
    assert any(".layers.49." in name for name in names)
    assert not [name for name in names if ".layers.50." in name or "lm_head" in name]


def test_attention_is_causal_with_no_mask_and_no_grouped_heads(checkpoint, comfyuis, monkeypatch):
    """With either, some builds of torch fall back to a kernel whose memory is quadratic in the tokens."""
    component = checkpoint.components[Part.TEXT_ENCODER]
    config = component.config
    weights = Weights(OnDisk(component), torch.device("cpu"), torch.float32)
    calls = []

    def attention(q, k, v, **options):
        calls.append((q.shape[1], k.shape[1], v.shape[1], options))
        return q

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    layers = offloaded_layers(config, weights)
    TextEncoder(config, weights, comfyuis, layers, resident_vision_tower(config, weights))("A cat", [])
    assert config.kv_heads < config.heads
    assert calls == [(config.heads, config.heads, config.heads, {"is_causal": True})] * 50
