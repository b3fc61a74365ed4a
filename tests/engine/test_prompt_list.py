import json

import pytest

from h3_core import H3Error
from h3_core.engine.prompt_list import convert_all, read_prompt_list

JOBS = [{"prompt": '[Shot 1] A 猫 says \u2028"hi" # twice', "seed": 1}, {"prompt": "A dog"}]
LINES = [json.dumps(job, ensure_ascii=False) for job in JOBS]


def read(tmp_path, data, name="jobs.txt"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return convert_all(read_prompt_list(tmp_path / name), name, lambda line, job: (line, job))


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("\n".join(LINES), [1, 2]),
        ("\ufeff" + "\r\n\r\n".join(LINES) + "\r\n\x1a", [1, 3]),
        ("\r".join(LINES), [1, 2]),
        ("# Jobs\n  " + "  # a note\n\ufeff".join(LINES), [2, 3]),
        (",\n".join(LINES), [1, 2]),
        ("\n".join(json.dumps(job, indent=2) for job in JOBS), [1, 5]),
        (json.dumps(JOBS, indent=2), [2, 6]),
        (json.dumps(JOBS), [1, 1]),
    ],
)
def test_json_is_read_however_it_was_saved(tmp_path, text, lines):
    assert read(tmp_path, text, "jobs.jsonl") == list(zip(lines, JOBS, strict=True))


def test_a_whole_number_may_have_a_point_unless_it_has_lost_digits(tmp_path):
    [(_, job)] = read(tmp_path, '{"steps": 12.0, "seconds": 4.5, "seed": 1.2345678901234567e19}')
    assert [type(value) for value in job.values()] == [int, float, float]


def test_any_other_line_of_a_text_file_is_a_prompt(tmp_path):
    text = f"  {JOBS[0]['prompt']} \r\n\r\n{LINES[1]}\r\n<d>Hello</d>"
    assert [job["prompt"] for _, job in read(tmp_path, text)] == [JOBS[0]["prompt"], "A dog", "<d>Hello</d>"]


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        ("A cat".encode("utf-16"), "jobs.txt", "not UTF-8"),
        ("A cat".encode("utf-16-le"), "jobs.txt", "not UTF-8"),
        ("A café".encode("cp1252"), "jobs.txt", "not UTF-8"),
        ("prompt,seed\nA cat,1", "jobs.csv", "is a table"),
        ("# nothing\n", "jobs.txt", "has no prompts"),
        ('{"prompt": "a"}\nA cat', "jobs.jsonl", "line 2: 'A cat' is not a JSON object"),
        ('A cat\n"prompt": "a"}', "jobs.txt", "line 2: .* is not a JSON object"),
        ('{"prompt": "a"\n{"prompt": "b"}\n{“prompt”: 1}', "jobs.txt", "line 1: .*its end.*\n.*line 3: .*column 2"),
        ('```json\n{"prompt": "a"}', "jobs.txt", "line 1: .* is not a JSON object"),
        ('{"prompt": "a", "seed": 1, "seed": 2}', "jobs.txt", "'seed' is given twice"),
        ('{"prompt": "a"} {"prompt": "b"}', "jobs.txt", "follows the closing bracket"),
        ("A cat\n\noverall_soundscape: Purring", "jobs.txt", "line 3: overall_soundscape belongs to the prompt above"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_line(tmp_path, data, name, message):
    with pytest.raises(H3Error, match=message):
        read(tmp_path, data, name)
