"""`embedding:NAME` in a prompt, against ComfyUI's parser and transformers' Qwen3-VL."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from h3_core import H3, H3Error
from h3_core.engine.execution import ExecutionConfig
from h3_core.engine.stages import Stages
from h3_core.inputs.embeddings import with_embeddings
from h3_core.model.text_encoder.tokenizer import Tokenizer
from support import comfyui_path, difference

WIDTH = 48
ORBIT, RAIN = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(0)).split(3)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "embeddings" / "weather").mkdir(parents=True)
    save_file({"a": torch.zeros(2, WIDTH), "qwen3vl_32b": ORBIT.clone()}, tmp_path / "embeddings" / "orbit.safetensors")
    torch.save({"vector": RAIN[0].clone()}, tmp_path / "embeddings" / "weather" / "rain.pt")
    return tmp_path / "embeddings"


def test_prompts_are_split_as_comfyui_splits_them(folder, tmp_path):
    prompts = [
        "embedding:orbit a kite",
        "A kite,  embedding:orbit.safetensors,  over\n\nthe sea embedding:rain",
        "embedding:weather/rain<Picture 1> waits\nembedding:orbit,",
        "embedding:orbit embedding:orbit[0s] it starts",
        "No (embedding:orbit) here,  nor myembedding:orbit",
    ]
    torch.save(prompts, tmp_path / "io")
    script = """if True:
        import sys, torch, comfy.cli_args
        comfy.cli_args.args.cpu = True
        from comfy.text_encoders.qwen3vl import Qwen3VLSDTokenizer
        tokenizer = Qwen3VLSDTokenizer(sys.argv[2], embedding_size=48, embedding_key="qwen3vl_32b")
        batches = [tokenizer.tokenize_with_weights(text, disable_weights=True) for text in torch.load(sys.argv[1])]
        torch.save([[token for token, _ in batch] for [batch] in batches], sys.argv[1])
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "io", folder], cwd=comfyui_path(), check=True)
    tokenizer = Tokenizer(comfyui_path() / "comfy" / "text_encoders" / "qwen25_tokenizer")
    for prompt, expected in zip(prompts, torch.load(tmp_path / "io"), strict=True):
        pieces = with_embeddings(prompt, [folder], WIDTH)
        ours = [x for piece in pieces for x in (tokenizer.ids(piece) if isinstance(piece, str) else piece.tolist())]
        assert ours == [token.tolist() if isinstance(token, torch.Tensor) else token for token in expected], prompt


def test_the_vectors_take_the_place_of_token_embeddings(pools, pipeline, checkpoint, folder):
    model = pipeline.text_encoder.model

    def embedded(text):
        return model.get_input_embeddings()(torch.tensor(pipeline.tokenizer(text, add_special_tokens=False).input_ids))

    with torch.no_grad():
        inputs = torch.cat((embedded("A kite "), ORBIT, embedded("flies"), RAIN))
        expected = model(inputs_embeds=inputs[None], output_hidden_states=True).hidden_states[50][0]
    stages = Stages(checkpoint, pools(1), ExecutionConfig(dtype="float32"), [folder])
    states, modalities = stages.encode_prompt("A kite embedding:orbit flies embedding:rain")
    assert difference(states, expected) < 1e-4 and set(modalities.tolist()) == {1}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("orbitt", "not in .*Did you mean embedding:orbit"),
        ("../outside", "not in .*Put it there"),
        ("narrow", "vectors of 7 values, and this text encoder takes 48"),
        ("page", "does not load"),
    ],
)
def test_an_embedding_that_cannot_be_used_is_named(folder, name, message):
    save_file({"x": ORBIT.clone()}, folder.parent / "outside.safetensors")
    save_file({"x": torch.ones(2, 7)}, folder / "narrow.safetensors")
    (folder / "page.safetensors").write_text("<html>")
    with pytest.raises(H3Error, match=message):
        with_embeddings(f"A kite embedding:{name}", [folder], WIDTH)


def test_a_job_is_another_one_once_its_embedding_has_changed(pools, checkpoint, folder):
    h3 = H3(checkpoint, pools(1), ExecutionConfig(), embeddings=[folder])
    first, again = (h3.check("embedding:orbit", width=64, height=64, frames=5).identity for _ in range(2))
    save_file({"qwen3vl_32b": 2 * ORBIT}, folder / "orbit.safetensors")
    assert first == again != h3.check("embedding:orbit", width=64, height=64, frames=5).identity
