"""Finding the networks, the tokenizer and the schedule in a model folder."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ..architecture import Part
from ..errors import H3Error
from .comfy_folders import find_set, is_models_folder, subfolder
from .json_config import Settings, positive

VARIANTS = ("auto", "fl2va", "ref2va")
INDEX = "model_index.json"
_TRANSFORMERS = {
    "transformer": "fl2va",
    "FL2VA/transformer": "fl2va",
    "transformer_ref": "ref2va",
    "Ref2VA/transformer": "ref2va",
}
_HOMES = {Part.TEXT_ENCODER: ("text_encoder",), Part.VIDEO_VAE: ("video_vae", "vae"), Part.AUDIO_VAE: ("audio_vae",)}


@dataclass(frozen=True)
class Found:
    paths: dict[Part, Path]
    variant: str | None = None  # None where the layout does not say
    shifts: tuple[float | None, float | None] = (None, None)  # of the video and the audio, likewise
    roots: tuple[Path, ...] = ()


def _first_complete(folders: list[Path]) -> Path | None:
    """People download one of the release's layouts, so a folder with weights beats one with only an index."""
    tiers = (("*.safetensors", "source/*.safetensors"), ("*.safetensors.index.json",))
    return next((folder for tier in tiers for folder in folders if any(any(folder.glob(name)) for name in tier)), None)


def _transformers(model: Path) -> dict[Path, str]:
    return {model / place: variant for place, variant in _TRANSFORMERS.items() if (model / place).is_dir()}


def is_release_folder(folder: Path) -> bool:
    """A cheap guess, for menus."""
    roots = [place.parent for place in _transformers(folder)]
    return any((root / name).exists() for root in roots for name in ("audio_scheduler", "video_vae", "audio_vae"))


def find(model: Path, variant: str, given: Collection[Part] = ()) -> Found:
    """`model` is the release's root, one variant's folder, a diffusers or models folder, or one transformer."""
    if not model.exists():
        raise H3Error(f"{model} does not exist. Give the path of a MiniMax-H3 folder or transformer file, or demo.")
    places = _transformers(model)
    if not places:
        return Found(find_set(model, variant, given) if is_models_folder(model) else {Part.DIT: model})
    for place in places:
        index = Settings.read(place.parent / INDEX)
        by_name = "ref2va" if place.parent.name.lower() == "ref2va" else places[place]
        places[place] = index.get(str, by_name, "_minimax_h3.partition")
    matching = [place for place, kind in places.items() if variant in ("auto", kind)]
    if not matching:
        raise H3Error(f"{model} has no {variant} transformer. Download it, or set variant to auto.")
    transformer = _first_complete(matching) or matching[0]
    roots = tuple(dict.fromkeys((transformer.parent, model, model / "FL2VA", model / "Ref2VA")))

    paths = {Part.DIT: transformer}
    for part, names in _HOMES.items():
        if folder := _first_complete([root / name for root in roots for name in names]):
            paths[part] = folder

    def shift(stream: str, scheduler: str) -> float | None:
        settings = Settings.read(roots[0] / scheduler / "scheduler_config.json", roots[0] / INDEX)
        return settings.get(positive, None, "shift", f"_minimax_h3.sigma_shift_scales.{stream}")

    shifts = shift("video", "scheduler"), shift("audio", "audio_scheduler")
    return Found(paths, places[transformer], shifts, roots)


def has_reference_transformer(model: Path) -> bool:
    if is_models_folder(model):
        return any("ref2va" in file.name.lower() for file in (model / subfolder(Part.DIT)).rglob("*.safetensors"))
    return any(
        variant == "ref2va" and any(place.glob("*.safetensors")) for place, variant in _transformers(model).items()
    )


def every_path(model: Path) -> list[tuple[Part, Path]]:
    """The networks of both variants."""
    others = [find(model, "ref2va").paths[Part.DIT]] if has_reference_transformer(model) else []
    return [*find(model, "auto").paths.items(), *((Part.DIT, place) for place in (*_transformers(model), *others))]


def is_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").is_file() or all(
        (folder / name).is_file() for name in ("vocab.json", "merges.txt")
    )


def find_tokenizer(text_encoder: Path, roots: tuple[Path, ...], spare: Path | None) -> Path | None:
    """Beside the encoder, in the model folder, or in the ComfyUI whose models folder holds the encoder."""
    folder = text_encoder if text_encoder.is_dir() else text_encoder.parent
    places = [folder.parent / "tokenizer", folder / "tokenizer", folder, *(root / "tokenizer" for root in roots)]
    places += [parent / "comfy" / "text_encoders" / "qwen25_tokenizer" for parent in folder.parents]
    return next((place for place in [*places, spare] if place and is_tokenizer(place)), None)
