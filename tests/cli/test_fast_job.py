"""The command of simulated/test_main_job.py with real values: a small clip on two CPU workers."""

import json

from benchmarks import default_files
from h3_core import cli
from support.media import read_mp4


def test_the_default_files_with_a_turbo_lora_and_fast_make_a_clip(tmp_path, capsys):
    """Each network has its true width and format, and one block."""
    models = default_files.write_models(tmp_path / "models", blocks=1)
    output = tmp_path / "clip.mp4"
    files = ["--model", models, "--lora", models / default_files.TURBO_LORA, "--output", output]
    flags = "--fast --sparse-min-tokens 0 --devices cpu,cpu --prompt Cats --width 96 --height 64 --frames 22"
    assert cli.main(["generate", *flags.split(), *map(str, files)]) == 0

    report = json.loads(capsys.readouterr().out.splitlines()[0])
    assert (report["steps"], report["sparse"]["steps"], len(report["worker_pids"])) == (4, [1, 2, 3], 2)
    assert report["attention"].startswith("Sol") and report["loras"][0]["left_out"] == []
    frames, sound, _ = read_mp4(output)
    assert frames.shape == (22, 64, 96, 3)
    assert frames.float().std() > 0 and sound.std() > 0
