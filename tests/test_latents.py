"""The file that latents are saved in."""

import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from h3_core import H3Error, Latents
from h3_core.latents import LatentsFile

VIDEO, AUDIO = torch.randn(1, 24, 2, 4, 3).transpose(3, 4), torch.randn(1, 32, 2, 8)


def test_the_file_is_plain_safetensors_with_a_version(tmp_path):
    path = Latents(VIDEO, AUDIO).save(tmp_path / "new folder" / "猫.safetensors", {"prompt": "Cats"})
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"h3_pool_latents": "1", "prompt": "Cats"}
        assert file.get_tensor("video").equal(VIDEO) and file.get_tensor("audio").equal(AUDIO)
    assert os.listdir(path.parent) == [path.name]


def test_a_file_of_version_1_loads_and_may_then_be_replaced(tmp_path):
    path = tmp_path / "cats.safetensors"
    save_file(
        {"video": VIDEO.contiguous(), "audio": AUDIO, "x": torch.ones(2)}, path, {"h3_pool_latents": "1", "a": "b"}
    )
    latents, saved = Latents.load(path), LatentsFile.read(path)
    path.write_bytes(b"")
    assert latents.video.equal(VIDEO) and latents.audio.equal(AUDIO)
    assert saved.notes == {"a": "b"} and saved.extras["x"].tolist() == [1, 1]


def test_a_soundtrack_without_a_rate_is_at_h3s_own(tmp_path):
    tensors = {"video": VIDEO.contiguous(), "audio": AUDIO, "soundtrack": torch.ones(2, 3)}
    save_file(tensors, tmp_path / "shot.safetensors", {"h3_pool_latents": "1"})
    waveform, rate = Latents.load(tmp_path / "shot.safetensors").soundtrack
    assert waveform.equal(torch.ones(2, 3)) and rate == 32_000


def test_a_failed_write_leaves_the_earlier_file(tmp_path, monkeypatch):
    path = Latents(VIDEO, AUDIO).save(tmp_path / "cats.safetensors")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(H3Error, match="No space left"):
        Latents(-VIDEO, AUDIO).save(path)
    assert Latents.load(path).video.equal(VIDEO) and os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_text("<html>"), "not a whole safetensors file"),
        (lambda path: save_file({"weight": AUDIO}, path), "holds no H3 Pool latents"),
        (lambda path: save_file({"audio": AUDIO}, path, {"h3_pool_latents": "2"}), "format 2.*Update H3 Pool"),
    ],
)
def test_another_file_is_named_for_what_it_is(tmp_path, write, message):
    write(tmp_path / "file")
    with pytest.raises(H3Error, match=message):
        Latents.load(tmp_path / "file")
