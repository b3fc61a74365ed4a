"""Opens one network's files from their headers: recognises the layout, translates the names and infers the sizes."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..architecture import Config, Part
from ..errors import H3Error
from .comfy_folders import DEFAULT_FILES
from .infer_config import READERS, HeaderView
from .json_config import Settings
from .key_maps import FusedOrder, Naming, recognise
from .quant.markers import take_schemes
from .quant.schemes import Scheme
from .safetensors_file import Header, Stored, file_stamp, parse_json, read_tensors

QKV_LAYOUTS = ("auto", FusedOrder.STACKED.value, FusedOrder.INTERLEAVED.value)

_DECLARED_ORDERS = {  # the values that qkv_layout may have in a file's metadata
    "stacked": FusedOrder.STACKED,
    "interleaved": FusedOrder.INTERLEAVED,
    "grouped": FusedOrder.INTERLEAVED,
}
_H3_CLASS_NAMES = ("MiniMaxH3", "AutoencoderKLLegacy", "qwen3_vl")


@dataclass(frozen=True)
class Address:
    """What a worker needs to open a component for itself, and to check that it has the same weights as the caller."""

    part: str
    path: str
    qkv_layout: str
    digest: str


@dataclass(frozen=True, eq=False)
class Component:
    """One network's weights on disk, as their headers and config files describe them."""

    part: Part
    path: Path
    config: Config
    tensors: dict[str, Stored]  # by internal name
    schemes: dict[str, Scheme]  # how each quantised layer is stored, by the layer's name
    metadata: dict[str, str]
    qkv: FusedOrder
    swiglu_order: FusedOrder  # the order of SwiGLU's gate and value
    provenance: str  # for the log: the layout, what decided the QKV order, and the quantised formats
    digest: str  # the same for copies of the same weights, on any machine
    stamps: dict[Path, tuple[int, int] | None]  # each file's `file_stamp` when it was opened

    def changed_on_disk(self) -> bool:
        return any(file_stamp(path) != stamp for path, stamp in self.stamps.items())

    @property
    def address(self) -> Address:
        qkv_layout = self.qkv.value if self.qkv.value in QKV_LAYOUTS else "auto"
        return Address(self.part.value, str(self.path), qkv_layout, self.digest)

    def bytes_in(self, prefix: str = "") -> int:
        """Return the total size of the tensors whose names start with `prefix`, a regular expression."""
        return sum(stored.nbytes for name, stored in self.tensors.items() if re.match(prefix, name))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the largest tensor that is not quantised."""

        def unquantised_bytes(stored: Stored) -> int:
            return stored.nbytes if stored.dtype.itemsize > 1 else 0

        return max(self.tensors.values(), key=unquantised_bytes).dtype


def open_component(part: Part, path: Path, qkv_layout: str = "auto") -> Component:
    """Describe the network at `path`, which is a safetensors file or that network's folder. No weights are loaded."""
    # The official video VAE keeps its weights in source/ and its latent statistics one level up.
    header = read_tensors(path / "source" if (path / "source").is_dir() else path)
    naming = _require_naming(part, path, header)
    tensors = {}
    for name, stored in header.tensors.items():
        if internal_name := naming.translate(name):
            tensors[internal_name] = stored
    schemes = take_schemes(path, tensors, header.metadata, naming)
    settings = _read_settings(part, path, header)
    config = READERS[part](HeaderView(path, tensors, schemes, settings))
    qkv, qkv_reason = _qkv_order(naming, path, header, settings, qkv_layout)

    provenance = [f"{naming.label} layout"]
    if qkv_reason:
        provenance.append(f"{qkv.value} QKV ({qkv_reason})")
    provenance += sorted({scheme.format for scheme in schemes.values()})
    files = {stored.path for stored in tensors.values()}
    return Component(
        part=part,
        path=path,
        config=config,
        tensors=tensors,
        schemes=schemes,
        metadata=header.metadata,
        qkv=qkv,
        swiglu_order=naming.swiglu_order,
        provenance=", ".join(provenance),
        digest=_digest((config, qkv, naming.swiglu_order, sorted(schemes.items())), tensors),
        stamps={file: file_stamp(file) for file in files},
    )


def _digest(description: object, tensors: dict[str, Stored]) -> str:
    """Hash the description, every tensor's name, dtype and shape, and a sample of the values."""
    digest = hashlib.sha256(repr(description).encode())
    for index, (name, stored) in enumerate(sorted(tensors.items())):
        digest.update(repr((name, stored.dtype, stored.shape)).encode())
        if index % 8 == 0:  # the sample tells apart files that share a header, as FL2VA and Ref2VA do
            digest.update(stored.first_bytes(64))
    return digest.hexdigest()


def _require_naming(part: Part, path: Path, header: Header) -> Naming:
    """Return the file's layout, or raise an error that says what the file holds instead of `part`."""
    naming = recognise(header.tensors)
    if naming is None:
        is_lora = any("lora" in name for name in header.tensors)
        hint = "a LoRA, which goes in loras or the H3 LoRA node, and " if is_lora else ""
        raise H3Error(f"{path} is {hint}not MiniMax-H3's {part.title}. Choose a file such as {DEFAULT_FILES[part]}.")
    if naming.part is not part:
        raise H3Error(
            f"{path} is H3's {naming.part.title}, not its {part.title}. Give it as {naming.part.value} instead."
        )
    return naming


def _read_settings(part: Part, path: Path, header: Header) -> Settings:
    """Gather the JSON configuration that comes with a network, from the files around it and from its metadata."""
    folder = path if path.is_dir() else path.parent
    config_files = [folder / "config.json", folder / "source" / "config.json"]
    if folder.name == "source":
        config_files.append(folder.parent / "config.json")
    sources = Settings.read(*config_files).sources
    if not path.is_dir():  # a single file may share its folder with another model's config.json
        sources = [(source, values) for source, values in sources if not _describes_another_model(values)]
    if part is Part.TEXT_ENCODER:
        for place in (folder.parent / "processor", folder):
            sources += Settings.read(place / "preprocessor_config.json", place / "processor_config.json").sources
            # The video's settings have the same keys as the images', so they go under a key of their own.
            for source, values in Settings.read(place / "video_preprocessor_config.json").sources:
                sources.append((source, {"video_processor": values}))
    if part is Part.DIT and "config" in header.metadata:
        source = f"The config metadata in {path}"
        sources.insert(0, (source, parse_json(header.metadata["config"], source).get("transformer", {})))
    return Settings(sources)


def _describes_another_model(config: dict[str, Any]) -> bool:
    """Return whether a config.json names a class, and that class is none of H3's."""
    for key in ("_class_name", "model_type"):
        if key in config:
            return not any(name in str(config[key]) for name in _H3_CLASS_NAMES)
    return False


def declared_order(path: Path, metadata: dict[str, str]) -> FusedOrder | None:
    """Return the QKV order that a file's metadata states, or None if it states none."""
    declared = metadata.get("qkv_layout")
    if declared is None:
        return None
    if declared not in _DECLARED_ORDERS:
        raise H3Error(
            f"{path} declares an unknown qkv_layout, {declared!r:.40}. Set qkv_layout to stacked or interleaved."
        )
    return _DECLARED_ORDERS[declared]


def _qkv_order(naming: Naming, path: Path, header: Header, settings: Settings, override: str) -> tuple[FusedOrder, str]:
    """Decide the order of the fused QKV rows. Also return the reason, which is empty if the names alone decide.

    The official transformer and ComfyUI's differ in this order but have the same names and shapes, so the only
    evidence is where the file came from.
    """
    if naming.qkv is not None:
        if override != "auto" and naming.part is Part.DIT:
            raise H3Error(f"qkv_layout={override} does not apply to {path}, which stores q, k and v apart. Use auto.")
        return naming.qkv, ""
    if override != "auto":
        return FusedOrder(override), "from qkv_layout"
    if declared := declared_order(path, header.metadata):
        return declared, "from its metadata"
    if {"repo_id", "partition"} <= header.metadata.keys():
        return FusedOrder.INTERLEAVED, "its metadata marks a merge of the official shards"
    if path.is_dir() or settings.get(str, "", "_class_name") == "MiniMaxH3DiTModel":
        return FusedOrder.INTERLEAVED, "as in the official folder"
    if path.name.lower().startswith(("minimax_h3_fl2va", "minimax_h3_ref2va")):
        return FusedOrder.STACKED, "from its file name, which is ComfyUI's"
    return FusedOrder.STACKED, "assumed, as in ComfyUI's files; if the clip is noise, set qkv_layout=interleaved"
