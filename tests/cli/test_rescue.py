"""A film or a batch whose sampling fails while its folder is full."""

import json
import re
from pathlib import Path

import pytest

from h3_core import H3Error
from h3_core.engine.session import Session
from h3_core.latents import LatentsFile

TINY = ["--model", "demo", "--width", "32", "--height", "32", "--frames", "22", "--steps", "3"]


@pytest.fixture
def failing(command, monkeypatch, tmp_path):
    """Runs a command in which the folder `full` takes no latents, and the forward with that number fails."""
    monkeypatch.chdir(tmp_path)
    usual_write, usual_predict = LatentsFile.write, Session.predict_tokens

    def run(full, forward, *words):
        forwards = []

        def write(file, path, *partial):
            if Path(path).parent.name == full:
                raise H3Error("No space left on device.")
            return usual_write(file, path, *partial)

        def predict(*arguments, **options):
            forwards.append(None)
            if len(forwards) == forward:
                raise H3Error("The device failed.")
            return usual_predict(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(LatentsFile, "write", write)
            patch.setattr(Session, "predict_tokens", predict)
            code, _, errors = command(*words)
        assert code == 1
        return errors

    return run


def test_a_film_saves_its_shots_and_its_last_steps_elsewhere(failing, command):
    words = ["film", "--shot", "In", "--shot", "Out", "--overlap", "5", *TINY]
    errors = failing("film.shots", 6, *words)
    rescued = re.search(r"1 finished shot\(s\) and 2 step\(s\) of the next were saved in (.+)\. To go on", errors)[1]
    assert json.loads(command(*words, "--keep", rescued)[1].splitlines()[0])["forwards"] == 1


def test_a_batch_saves_a_failed_jobs_steps_elsewhere(failing, command, tmp_path, caplog):
    (tmp_path / "jobs.txt").write_text("A cat")
    words = ["batch", "jobs.txt", "--output", "out", *TINY]
    rescued, wanted = re.search(
        r"are kept in (.+)\. To go on.*move that file to (.+), and", failing("out", 3, *words)
    ).groups()
    Path(rescued).replace(wanted)
    assert command(*words)[0] == 0 and "Resuming after step 2 of 3" in caplog.text
