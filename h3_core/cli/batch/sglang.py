"""The request body of SGLang's video API, turned into our own settings. The meanings are those of sglang 1.0.1."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...engine.settings import SettingsReader, as_list, check_keys
from ...errors import H3Error, one_of, whole_number
from ...geometry import FPS, MAX_FRAMES
from ...media import audio
from .seeds import MOST_SEEDS
from .uris import local_path

RENAMED = {
    "num_inference_steps": "steps",
    "flow_shift": "video_shift",
    "audio_flow_shift": "audio_shift",
    "n": "num_outputs_per_prompt",
}
TARGET = {"short_edge": "short_edge", "aspect_ratio": "aspect_ratio", "duration_seconds": "seconds"}
SGLANG_KEYS = ("task", "target", "model", "num_outputs_per_prompt", *RENAMED)
CONDITION_KEYS = ("type", "uri", "role", "frame_index", "start_time_seconds")
REFERENCES = {
    "image": "reference_image",
    "video": "reference_video",
    "video_audio": "reference_video",  # a video that must have sound
    "audio": "reference_audio",
}
# What each task's conditions must be, with the test of the roles that they have.
TASKS: dict[str, tuple[str, Callable[[set[str]], bool]]] = {
    "t2va": ("no conditions", lambda roles: not roles),
    "fl2va": ("keyframes and nothing else", lambda roles: roles == {"keyframe"}),
    "ref2va": ("at least one reference", lambda roles: "reference" in roles),
}
LONGEST_REFERENCE = MAX_FRAMES / FPS  # seconds


class RequestTranslator:
    """Rewrites SGLang's keys in a line of a jobs file. Our own keys pass, so a line may have both."""

    def __init__(self, reader: SettingsReader, data_folder: Path) -> None:
        self._reader = reader
        self._data_folder = data_folder

    def translate(self, line: dict[str, Any], notices: list[str]) -> dict[str, Any]:
        """Return the line in our own keys, except for `num_outputs_per_prompt`. It adds its notices to `notices`."""
        settings = dict(line)
        task = settings.pop("task", None)
        if (task is not None or "target" in settings) and "quality" in settings:
            raise H3Error(
                "In a request for SGLang, quality chooses its caching, which differs from ours. Remove it. Use cache "
                "for speed, and --quality for the file."
            )
        if (model := settings.pop("model", None)) is not None:
            notices.append(f"The jobs name the model {model!r:.80}. As on a server, they get the one that is loaded.")
        if settings.get("n") == 1 or "num_outputs_per_prompt" in settings:  # SGLang then ignores n, too
            settings.pop("n", None)
        for theirs, ours in RENAMED.items():
            _rename(settings, theirs, ours, settings.pop(theirs, None))
        if "num_outputs_per_prompt" in settings:
            whole_number("num_outputs_per_prompt", settings["num_outputs_per_prompt"], 1, MOST_SEEDS)
        self._read_target(settings, notices)

        given = settings.get("conditions", [])
        if isinstance(given, list) and given:
            settings["conditions"] = [self._condition(item) if _is_theirs(item) else item for item in given]
        if task is not None:
            self._apply_task(one_of("task", task, TASKS), settings)
        return settings

    def _read_target(self, settings: dict[str, Any], notices: list[str]) -> None:
        target = check_keys("target", settings.pop("target", {}), TARGET)
        if "duration_seconds" in target and "seconds" in settings:
            # SGLang's own `seconds` is a whole number that only its transport uses.
            seconds, duration = settings.pop("seconds"), target["duration_seconds"]
            if str(seconds).partition(".")[0] != str(duration).partition(".")[0]:
                notices.append("Where seconds and target.duration_seconds differ, the latter counts, as in SGLang.")
        for theirs, value in target.items():
            _rename(settings, f"target.{theirs}", TARGET[theirs], value)

    def _condition(self, data: dict[str, Any]) -> dict[str, Any]:
        condition = check_keys("A condition", data, CONDITION_KEYS)
        role = one_of("A condition's role", condition.get("role"), ("keyframe", "reference"))
        kind = one_of(f"A {role}'s type", condition.get("type"), REFERENCES if role == "reference" else ("image",))
        if condition.get("start_time_seconds"):
            raise H3Error("start_time_seconds is not supported. Cut the start off the video, and remove it.")
        if ("frame_index" in condition) != (role == "keyframe"):
            raise H3Error("A keyframe needs a frame_index, such as 0 or -1, and a reference must not have one.")
        path = local_path(condition.get("uri"), self._data_folder)
        if role == "keyframe":
            return {"keyframe": path, "frame": condition["frame_index"]}
        if kind == "video_audio" and self._seconds_of_sound(path, 1.0) is None:
            raise H3Error(f"{path} has the type video_audio, but no sound. Give it the type video.")
        return {REFERENCES[kind]: path}

    def _apply_task(self, task: str, settings: dict[str, Any]) -> None:
        """Check the conditions against the task, and fill in what SGLang does for `ref2va`."""
        conditions = [item for item in as_list(settings.get("conditions")) if isinstance(item, dict)]
        wanted, is_met = TASKS[task]
        if not is_met({"keyframe" if "keyframe" in condition else "reference" for condition in conditions}):
            raise H3Error(f"The task {task} takes {wanted}. Change the task or the conditions.")
        if task != "ref2va":
            return
        if settings.get("aspect_ratio") == "auto":
            settings["aspect_ratio"] = "16:9"  # even if there is a keyframe
        if not settings.keys() & {"seconds", "frames"}:
            paths = [item.get("reference_audio") or item.get("reference_video") for item in conditions]
            lengths = [seconds for path in paths if path and (seconds := self._seconds_of_sound(path))]
            if len(lengths) > 1:
                raise H3Error("Several references have sound, so none sets the length. Give target.duration_seconds.")
            if lengths:
                settings["seconds"] = lengths[0]

    def _seconds_of_sound(self, path: str, most: float = LONGEST_REFERENCE) -> float | None:
        sound = audio.original_of_file(self._reader.path("A condition's uri", path), most)
        return None if sound is None else sound.waveform.shape[1] / sound.rate


def _is_theirs(condition: object) -> bool:
    return isinstance(condition, dict) and bool(condition.keys() & set(CONDITION_KEYS))


def _rename(settings: dict[str, Any], theirs: str, ours: str, value: object) -> None:
    if value is None:
        return
    if settings.setdefault(ours, value) != value:
        raise H3Error(f"{theirs} and {ours} are the same setting, and they differ. Keep one.")
