"""Scripts written for the released version keep working: its Python names, its report and its command line.

A later version may add names, members, report keys, flags and choices, and arguments that have a default.
These tests import only public names, so that no move inside the package needs to change them.
"""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import tomllib
import torch
from safetensors.torch import save_file

import h3_core
from h3_core import H3, CacheConfig, Clip, H3Error, Latents, Lora
from h3_core.cli import main

ROOT = Path(__file__).parents[1]
COMMANDS = json.loads((ROOT / "tests" / "released" / "commands.json").read_text(encoding="utf-8"))

NAMES = {"H3", "CacheConfig", "Clip", "H3Error", "Keyframe", "Latents", "Lora", "Reference"}
# Each value is the released arguments that may be given by position, in order, with their defaults.
POSITIONAL_ARGUMENTS = {
    "H3.load": "model",
    "H3.generate": "self prompt",
    "H3.close": "self",
    "H3.unload": "self",
    "CacheConfig": "fn=1 bn=0 warmup=4 threshold=0.08 max_consecutive=3 taylor_order=0 mask=None audio_check=True "
    "stretch_mask=False",
    "CacheConfig.preset": "name",
    "CacheConfig.changed": "self",
    "Clip": "video audio latents report",
    "Clip.save": "self path",
    "Keyframe": "image frame=0",
    "Latents": "video audio",
    "Lora": "path strength=1.0 alpha=None",
    "Reference.image": "image short_edge=None",
    "Reference.video": "frames_or_path fps=None audio=None short_edge=None",
    "Reference.audio": "waveform_or_path sample_rate=None",
}
KEYWORD_ARGUMENTS = {
    "H3.load": "text_encoder=None video_vae=None audio_vae=None tokenizer=None variant='auto' devices='auto' "
    "ulysses=None ring=None tensor=None attention='auto' dtype='auto' transport='auto' shares=None memory=None "
    "qkv_layout='auto' head_layout='auto' listen=None secret=None progress=True",
    "H3.generate": "width=None height=None frames=None aspect_ratio=None short_edge=None seconds=None steps=None "
    "seed=0 conditions=None sampler=None video_shift=None audio_shift=None sigmas=None vsa_sparsity=None "
    "vsa_ref_keep_rate=None vsa_tile_size=None loras=None cache=None noise=None on_step=None output=None",
}
REPORT_KEYS = (
    "forwards forward_seconds restarts cached_steps computed_steps blocks_saved cache worker_pids variant tokens "
    "steps sigmas video_shift audio_shift loras vsa streamed_blocks layout attention transport dtype seconds"
)
SMALL_RUN = {"width": 64, "height": 32, "frames": 5, "steps": 2}


def spelled(parameter):
    return parameter.name if parameter.default is parameter.empty else f"{parameter.name}={parameter.default!r}"


def test_the_released_names_are_exported():
    assert set(h3_core.__all__) >= NAMES
    assert {getattr(h3_core, name).__name__ for name in h3_core.__all__} == set(h3_core.__all__) <= set(dir(h3_core))


def test_a_clip_is_still_a_dataclass():
    clip = h3_core.Clip(torch.ones(5, 2, 2, 3), torch.ones(2, 8), None, {"steps": 1})
    silent = dataclasses.replace(clip, audio=0 * clip.audio)
    assert silent.video is clip.video and silent.report == {"steps": 1} and not silent.audio.any()


@pytest.mark.parametrize("name", POSITIONAL_ARGUMENTS)
def test_a_released_call_keeps_its_arguments_and_defaults(name):
    positional = POSITIONAL_ARGUMENTS[name].split()
    keywords = KEYWORD_ARGUMENTS.get(name, "").split()
    parameters = inspect.signature(attrgetter(name)(h3_core)).parameters.values()
    by_position = [spelled(each) for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    by_name = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]

    assert by_position[: len(positional)] == positional
    assert set(keywords) <= {spelled(each) for each in by_name}
    assert {each.name for each in by_name if each.default is each.empty} <= set(positional)


def test_the_cache_presets_keep_their_names_and_settings():
    assert CacheConfig.preset("balanced") == CacheConfig()
    assert CacheConfig.preset("conservative") == CacheConfig(threshold=0.04, max_consecutive=1)
    assert CacheConfig.preset("aggressive") == CacheConfig(fn=2, bn=1, threshold=0.4, max_consecutive=4, taylor_order=2)
    assert "".join(map(str, CacheConfig.preset("static").mask)) == "11111111111111101010101010000000100000001000000011"
    assert CacheConfig.preset("conservative").changed(bn=2) == CacheConfig(threshold=0.04, max_consecutive=1, bn=2)


def test_a_mistake_is_an_h3_error(tmp_path):
    with pytest.raises(H3Error):
        H3.load(tmp_path / "absent", devices="cpu")


@pytest.fixture(scope="module")
def h3():
    with H3.load("demo", devices="cpu", progress=False) as loaded:
        yield loaded


def test_a_clip_keeps_its_members(h3, tmp_path):
    steps = []
    clip = h3.generate("A cat", **SMALL_RUN, on_step=lambda index, latents: steps.append((index, type(latents))))
    assert steps == [(0, Latents), (1, Latents)]
    assert isinstance(clip, Clip)
    assert clip.video.shape == (5, 32, 64, 3)
    assert clip.audio.ndim == 2 and len(clip.audio) == 2

    video, audio = clip.latents
    assert video is clip.latents.video and video.shape[:2] == (1, 24)
    assert audio is clip.latents.audio and audio.shape[:3] == (1, 32, 2)
    assert clip.save(tmp_path / "cat.mp4").is_file()


def test_the_error_of_a_failed_write_carries_the_clip(h3, tmp_path):
    output = tmp_path / "cat.mp4"
    with pytest.raises(H3Error) as failure:
        # A folder takes the file's name after the arguments were checked.
        h3.generate("A cat", **SMALL_RUN, output=output, on_step=lambda *step: output.mkdir(exist_ok=True))
    assert isinstance(failure.value.clip, Clip)


def test_the_report_keeps_its_keys(h3, tmp_path):
    lora = tmp_path / "lora.safetensors"
    save_file({"blocks.0.norm1.diff": torch.ones(128)}, lora)
    features = {"loras": [Lora(lora)], "cache": CacheConfig(warmup=1), "vsa_sparsity": 0.5, "vsa_tile_size": 64}
    report = json.loads(json.dumps(h3.generate("A cat", **SMALL_RUN, **features).report))

    assert report.keys() >= set(REPORT_KEYS.split())
    assert report["layout"].keys() >= {"tensor", "ulysses", "ring", "shares", "exchange", "waves"}
    assert report["seconds"].keys() >= {"start", "encode", "load", "sample", "decode"}
    assert report["cache"].keys() >= {"summary", "computed_for_audio", "changes"}
    assert report["cache"]["changes"][1].keys() >= {"all", "audio", "video"}
    assert report["vsa"].keys() >= {"tile", "sparsity", "ref_keep_rate"}
    assert report["loras"][0].keys() >= {"path", "strength", "left_out"}


def test_a_plain_run_reports_the_features_that_it_did_not_use(h3):
    report = h3.generate("A cat", **SMALL_RUN).report
    assert report.keys() >= set(REPORT_KEYS.split())
    assert (report["cache"], report["vsa"], report["loras"]) == (None, None, [])


def test_notices_go_to_the_logger_h3_pool(h3, caplog):
    h3.generate("A cat", **SMALL_RUN | {"width": 70})
    assert any(record.name.partition(".")[0] == "h3_pool" and "70" in record.getMessage() for record in caplog.records)


def test_the_command_keeps_its_entry_points():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert project["scripts"]["h3-pool"] == "h3_core.cli:main"
    usage = subprocess.check_output([sys.executable, "-m", "h3_core", "--help"], cwd=ROOT, text=True)
    assert usage.startswith("usage: h3-pool")


@pytest.fixture
def help_of(capsys, monkeypatch):
    """Give a function that returns a command's help, without colours or wrapped lines."""
    monkeypatch.setenv("COLUMNS", "10000")
    monkeypatch.setenv("PYTHON_COLORS", "0")

    def read(command):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([command, "--help"])
        return capsys.readouterr().out

    return read


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_flags_and_their_choices(help_of, command):
    text = help_of(command)
    for flag, released in COMMANDS[command].items():
        # A flag's entry looks like "  --steps STEPS", "  --cache [{a,b}]" or "  --check, --no-check".
        entry = re.search(rf"^  (?:-\S+, )*{flag}(?![\w-])(?: (\S+))?", text, re.MULTILINE)
        assert entry, flag
        value = entry[1] or ""
        assert bool(value) == (released["value"] != "none"), flag
        if released["value"] == "optional":
            assert value.startswith("["), flag
        if "choices" in released:
            assert set(value.strip("[]{}").split(",")) >= set(released["choices"]), flag


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_requires_nothing_new(help_of, command):
    usage = help_of(command).splitlines()[0].partition(f"h3-pool {command}")[2]
    while "[" in usage:
        usage = re.sub(r"\[[^][]*\]", "", usage)  # What is optional stands in brackets.
    positionals = re.sub(r"--[\w-]+ \S+", "", usage)
    released = {flag for flag, spec in COMMANDS[command].items() if spec.get("required")}
    assert set(re.findall(r"--[\w-]+", usage)) <= released
    assert positionals.split() == []
