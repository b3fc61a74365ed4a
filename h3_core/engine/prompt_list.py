"""Reading a list of prompts and JSON settings: a batch's jobs file, or a film's script."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..errors import H3Error

T = TypeVar("T")

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".ods")
MOST_PROBLEMS = 20  # that one message lists

SKIPPED = re.compile(r"(?:[\s\ufeff]+|#.*)*")  # blank lines and comments; joined files have a BOM at each join
JSON_START = re.compile(r"\{|\[\s*[{\]]")  # a prompt may well start with a bracket, as in [Shot 1]
# What is surely no prompt: a piece of an object that has lost a brace, or the fence or comment of pasted code.
JSON_FRAGMENT = re.compile(r"""["'“”]prompt["'“”]\s*:|^"\w+"\s*:|^[\]},\s]+$|^```|^//""")
# The later paragraphs of a prompt in H3's official form. Alone on a line, each would become a clip of its own.
LATER_PARAGRAPH = re.compile(r"(overall_soundscape|non_diegetic_music):")
NEXT_ENTRY = re.compile(r"^(?=[^\s\]}])|\Z", re.MULTILINE)


class Entry(NamedTuple):
    """One prompt with its settings, or the reason why it cannot be read."""

    line: int
    data: dict[str, Any] | H3Error


def read_prompt_list(path: Path) -> list[Entry]:
    """Read a UTF-8 file. If its suffix says that it is JSON, a line of plain text is an error and not a prompt."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise H3Error(f"{path} is a table. Give a text file with one prompt a line, or JSON Lines.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise H3Error(f"Cannot read {path}: {error.strerror}. Give a text file with one prompt a line.") from None
    except UnicodeDecodeError:
        raise H3Error(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None
    if "\0" in text:
        raise H3Error(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.")
    return parse_prompt_list(text, only_json=path.suffix.lower() in JSON_SUFFIXES)


def parse_prompt_list(text: str, only_json: bool = False) -> list[Entry]:
    """Split a text into entries: a line of text, or a JSON object, which may span lines and be in an array."""
    text = re.sub(r"\r\n?", "\n", text).removesuffix("\x1a")  # DOS programs end a file with that character
    entries = []
    line, counted = 1, 0
    position = _skip(text, 0)
    while position < len(text):
        line += text.count("\n", counted, position)
        counted = position
        if JSON_START.match(text, position):
            found, end = _json_entries(text, position, line)
        else:
            end = _line_end(text, position)
            found = [Entry(line, _plain_prompt(text[position:end].strip(), only_json))]
        entries += found
        position = _skip(text, end)
    return entries


def convert_all(entries: list[Entry], source: str, convert: Callable[[int, dict[str, Any]], T]) -> list[T]:
    """Call `convert` with each entry's line and data. If any fails, raise one error that names all their lines."""
    if not entries:
        raise H3Error(f"{source} has no prompts. Write one on each line.")
    results, problems = [], []
    for line, data in entries:
        try:
            if isinstance(data, H3Error):
                raise data
            results.append(convert(line, data))
        except H3Error as error:
            problems.append(f"{source}, line {line}: {error}")
    if len(problems) > MOST_PROBLEMS:
        problems[MOST_PROBLEMS:] = [f"And {len(problems) - MOST_PROBLEMS} more."]
    if problems:
        raise H3Error("\n".join(problems))
    return results


def take_prompt(data: dict[str, Any]) -> str:
    """Remove the prompt from an entry's settings, and return it."""
    prompt = data.pop("prompt", None)
    if not isinstance(prompt, str):
        raise H3Error(f'prompt is {"missing" if prompt is None else repr(prompt)[:60]}. Give "prompt": "some text".')
    return prompt


def _skip(text: str, position: int) -> int:
    match = SKIPPED.match(text, position)
    assert match is not None  # it may be empty
    return match.end()


def _line_end(text: str, position: int) -> int:
    end = text.find("\n", position)
    return len(text) if end < 0 else end


def _plain_prompt(prompt: str, only_json: bool) -> dict[str, Any] | H3Error:
    if only_json or JSON_FRAGMENT.search(prompt):
        return H3Error(f'{prompt[:60]!r} is not a JSON object. Write it like {{"prompt": "A cat", "seed": 1}}.')
    if paragraph := LATER_PARAGRAPH.match(prompt):
        return H3Error(
            f"{paragraph[1]} belongs to the prompt above it, but each line is a prompt of its own. Join them on one "
            'line, or write {"prompt": "..."} with \\n between the paragraphs.'
        )
    return {"prompt": prompt}


def _json_entries(text: str, start: int, line: int) -> tuple[list[Entry], int]:
    """Read the object or the array of objects at `start`. Also return where reading is to go on."""
    try:
        value, end = _decoder().raw_decode(text, start)
    except (ValueError, RecursionError, H3Error) as error:
        following = NEXT_ENTRY.search(text, _line_end(text, start))
        assert following is not None  # it matches the text's end
        return [Entry(line, _broken(error, following.start()))], following.start()
    rest = text[end : _line_end(text, end)].strip().removeprefix(",").lstrip()
    if rest and not rest.startswith("#"):
        problem = H3Error(f"{rest[:40]!r} follows the closing bracket. Give each prompt a line of its own.")
        return [Entry(line, problem)], _line_end(text, end)
    if isinstance(value, dict):
        return [Entry(line, value)], _line_end(text, end)
    return list(_array_entries(text, start, line, len(value))), _line_end(text, end)


def _array_entries(text: str, start: int, line: int, items: int) -> Iterator[Entry]:
    """Read again the items of an array that is known to be valid, to learn the line of each."""
    position = start + 1
    for _ in range(items):
        while text[position] in " \t\n,":
            position += 1
        line += text.count("\n", start, position)
        start = position
        item, position = _decoder().raw_decode(text, position)
        yield Entry(line, item if isinstance(item, dict) else H3Error(f"{item!r:.60} is not a JSON object."))


def _broken(error: Exception, entry_end: int) -> H3Error:
    if isinstance(error, H3Error):
        return error
    reason = str(error)[:80]
    if isinstance(error, json.JSONDecodeError):
        place = f"line {error.lineno}, column {error.colno}" if error.pos < entry_end else "its end"
        reason = f"{error.msg.removesuffix(' at')} at {place}"
    return H3Error(
        f"This is not valid JSON ({reason}). Use straight double quotes, write a backslash as \\\\ or /, and close "
        "each bracket."
    )


def _decoder() -> json.JSONDecoder:
    return json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_number)


def _number(text: str) -> float:
    """Read 12.0 as 12, since that is how tables export a column of whole numbers that has gaps."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data = dict(pairs)
    if len(data) < len(pairs):
        keys = [key for key, _ in pairs]
        raise H3Error(f"{max(keys, key=keys.count)!r:.60} is given twice. Keep one.")
    return data
