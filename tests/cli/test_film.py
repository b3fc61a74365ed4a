import json
import re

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


def test_a_film_needs_a_script_or_shots_but_not_both(command):
    for shots in ([], ["script.txt", "--shot", "In"]):
        assert "either a script file, or --shot" in command("film", *shots, "--model", "demo")[2]
