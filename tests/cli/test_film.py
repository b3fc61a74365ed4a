import json
import re

import pytest

from h3_core import H3Error
from h3_core.latents import LatentsFile


def test_a_film_whose_folder_takes_no_more_shots_saves_them_elsewhere_and_goes_on_from_there(
    command, tmp_path, monkeypatch
):
    def write(file, path, *partial):
        if path.parent.name == "film.shots":
            raise H3Error("No space left on device.")
        return usual_write(file, path, *partial)

    def fail_to_decode(*arguments):
        raise H3Error("The decoder failed.")

    usual_write = LatentsFile.write
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(LatentsFile, "write", write)
    flags = "--model demo --width 32 --height 32 --steps 1 --frames 22 --overlap 5"
    words = ["film", "--shot", "In", "--shot", "Out", *flags.split()]
    with monkeypatch.context() as patch:
        patch.setattr("h3_core.engine.stages.Stages.stream_video", fail_to_decode)
        code, _, errors = command(*words)
    rescued = re.search(r"2 finished shot\(s\) were saved in (.+)\. To go on", errors)[1]
    report = json.loads(command(*words, "--keep", rescued)[1].splitlines()[0])
    assert code == 1 and report["forwards"] == 0 and (tmp_path / "film.mp4").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"source": "film.mp4", "denoise": 0.5},
        {"source": {"reference_video": "film.mp4", "audio": False}, "denoise": 0.5},
        {"soundtrack": "film.mp4"},
        {"conditions": [{"continuation": "film.mp4"}]},
        {"controls": [{"file": "demo", "video": "film.mp4"}]},
    ],
)
def test_a_film_does_not_replace_a_video_that_its_script_reads(command, tmp_path, monkeypatch, settings):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "film.mp4").write_bytes(b"the first cut")
    (tmp_path / "script.txt").write_text(json.dumps({"prompt": "In"} | settings))
    assert "The output would replace" in command("film", "script.txt", "--model", "demo")[2]
    assert (tmp_path / "film.mp4").read_bytes() == b"the first cut"


def test_a_film_needs_a_script_or_shots_but_not_both(command):
    for shots in ([], ["script.txt", "--shot", "In"]):
        assert "either a script file, or --shot" in command("film", *shots, "--model", "demo")[2]
