"""Finding the networks, the tokenizer and the schedule in a model folder."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ..architecture import Part
from ..errors import H3Error
from .comfy_folders import find_set, is_models_folder, subfolder
from .files import SUFFIXES, read_weights
from .json_config import Settings, positive
from .key_maps import networks_in
from .variants import FL2VA, REF2VA, variants_in_name

VARIANTS = ("auto", FL2VA, REF2VA)
INDEX = "model_index.json"
# Where the diffusers and official releases keep each network.
_TRANSFORMER_FOLDERS = {
    "transformer": FL2VA,
    "FL2VA/transformer": FL2VA,
    "transformer_ref": REF2VA,
    "Ref2VA/transformer": REF2VA,
}
_PART_FOLDERS = {
    Part.TEXT_ENCODER: ("text_encoder",),
    Part.VIDEO_VAE: ("video_vae", "vae"),
    Part.AUDIO_VAE: ("audio_vae",),
}


@dataclass(frozen=True)
class FolderContents:
    """The networks in a model folder, and what the folder says about them. None means that it does not say."""

    paths: dict[Part, Path]
    variant: str | None = None
    shifts: tuple[float | None, float | None] = (None, None)  # the video's and the audio's
    roots: tuple[Path, ...] = ()  # the folders that were searched, nearest to the transformer first


def _first_with_weights(folders: list[Path]) -> Path | None:
    """Return the first folder that holds weights, else the first that holds a shard index.

    People download the weights for only one of the release's layouts, so the others may have just their indexes.
    """
    for folder in folders:
        if any(folder.glob("*.safetensors")) or any(folder.glob("source/*.safetensors")):
            return folder
    for folder in folders:
        if any(folder.glob("*.safetensors.index.json")):
            return folder
    return None


def _transformer_folders(model: Path) -> dict[Path, str]:
    """Map each transformer folder in `model` to the variant that a folder of that name usually holds."""
    return {model / name: variant for name, variant in _TRANSFORMER_FOLDERS.items() if (model / name).is_dir()}


def _declared_variant(transformer: Path, usual: str) -> str:
    """Return a transformer folder's variant: from the model index beside it, else from the folders' names."""
    by_name = REF2VA if transformer.parent.name.lower() == REF2VA else usual
    return Settings.read(transformer.parent / INDEX).get(str, by_name, "_minimax_h3.partition")


def _declared_shift(root: Path, scheduler: str, stream: str) -> float | None:
    settings = Settings.read(root / scheduler / "scheduler_config.json", root / INDEX)
    return settings.get(positive, None, "shift", f"_minimax_h3.sigma_shift_scales.{stream}")


def is_release_folder(folder: Path) -> bool:
    """Guess whether a folder holds a release of H3. It opens no file, so it is cheap enough for filling menus."""
    roots = [transformer.parent for transformer in _transformer_folders(folder)]
    return any((root / name).exists() for root in roots for name in ("audio_scheduler", "video_vae", "audio_vae"))


def find(model: Path, variant: str, given: Collection[Part] = ()) -> FolderContents:
    """Locate H3's networks under `model`.

    `model` is the release's root, one variant's folder, a diffusers folder, ComfyUI's models folder, or one file.
    A models folder is not searched for the parts in `given`, for which the user has named files.
    """
    if not model.exists():
        raise H3Error(f"{model} does not exist. Give the path of a MiniMax-H3 folder or transformer file, or demo.")
    variants = {folder: _declared_variant(folder, usual) for folder, usual in _transformer_folders(model).items()}
    if not variants:
        return FolderContents(find_set(model, variant, given) if is_models_folder(model) else _parts_of_file(model))
    matching = [folder for folder, declared in variants.items() if variant in ("auto", declared)]
    if not matching:
        raise H3Error(f"{model} has no {variant} transformer. Download it, or set variant to auto.")
    transformer = _first_with_weights(matching) or matching[0]
    roots = tuple(dict.fromkeys((transformer.parent, model, model / "FL2VA", model / "Ref2VA")))

    paths = {Part.DIT: transformer}
    for part, names in _PART_FOLDERS.items():
        if folder := _first_with_weights([root / name for root in roots for name in names]):
            paths[part] = folder

    video_shift = _declared_shift(transformer.parent, "scheduler", "video")
    audio_shift = _declared_shift(transformer.parent, "audio_scheduler", "audio")
    return FolderContents(paths, variants[transformer], (video_shift, audio_shift), roots)


def _parts_of_file(model: Path) -> dict[Part, Path]:
    """Map the transformer to `model`, and with it each other network that an all-in-one checkpoint holds."""
    networks = networks_in(read_weights(model).tensors) if model.is_file() else {}
    return dict.fromkeys(networks if Part.DIT in networks else [Part.DIT], model)


def has_reference_transformer(model: Path) -> bool:
    """Return whether a folder holds weights for Ref2VA, going by the names of its files and folders."""
    if is_models_folder(model):
        files = [file for file in (model / subfolder(Part.DIT)).rglob("*") if file.suffix in SUFFIXES]
        return any(REF2VA in variants_in_name(file.name) for file in files)
    transformers = _transformer_folders(model)
    return any(variant == REF2VA and any(folder.glob("*.safetensors")) for folder, variant in transformers.items())


def every_path(model: Path) -> list[tuple[Part, Path]]:
    """List every network under `model`, with the transformers of both variants. A path may be listed twice."""
    transformers = list(_transformer_folders(model))
    if has_reference_transformer(model):
        transformers.append(find(model, REF2VA).paths[Part.DIT])
    return [*find(model, "auto").paths.items(), *((Part.DIT, path) for path in transformers)]


def is_tokenizer(folder: Path) -> bool:
    if (folder / "tokenizer.json").is_file():
        return True
    return (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file()


def find_tokenizer(text_encoder: Path, roots: tuple[Path, ...], fallback: Path | None) -> Path | None:
    """Look for a tokenizer beside the text encoder, in the model folder, and in any ComfyUI that holds the encoder."""
    folder = text_encoder if text_encoder.is_dir() else text_encoder.parent
    candidates = [folder.parent / "tokenizer", folder / "tokenizer", folder]
    candidates += [root / "tokenizer" for root in roots]
    candidates += [parent / "comfy" / "text_encoders" / "qwen25_tokenizer" for parent in folder.parents]
    if fallback is not None:
        candidates.append(fallback)
    return next((candidate for candidate in candidates if is_tokenizer(candidate)), None)
