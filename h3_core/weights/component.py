"""One network's weights on disk: recognised, translated and sized from headers, with no weight read."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from ..architecture import Config, Part
from ..errors import H3Error
from .comfy_folders import DEFAULT_FILES
from .infer_config import READERS, HeaderView
from .json_config import Settings
from .key_maps import FusedOrder, Naming, recognise
from .quant.schemes import Scheme, take_schemes
from .safetensors_file import Header, Stored, file_stamp, parse_json, read_tensors

QKV_LAYOUTS = ("auto", FusedOrder.STACKED.value, FusedOrder.INTERLEAVED.value)


@dataclass(frozen=True)
class Address:
    """How the caller names a component to a worker, which opens it for itself."""

    part: str
    path: str
    qkv_layout: str
    digest: str


@dataclass(frozen=True, eq=False)
class Component:
    part: Part
    path: Path
    config: Config
    tensors: dict[str, Stored]  # by internal name
    schemes: dict[str, Scheme]  # of the quantised layers
    metadata: dict[str, str]
    qkv: FusedOrder
    gated: FusedOrder
    provenance: str  # the layout, and what decided the row order
    digest: str
    stamps: dict[Path, tuple[int, int] | None]

    def changed_on_disk(self) -> bool:
        return any(file_stamp(path) != stamp for path, stamp in self.stamps.items())

    @property
    def address(self) -> Address:
        return Address(
            self.part.value, str(self.path), self.qkv.value if self.qkv.value in QKV_LAYOUTS else "auto", self.digest
        )

    def bytes_in(self, prefix: str = "") -> int:
        """Of the tensors whose names match."""
        return sum(stored.nbytes for name, stored in self.tensors.items() if re.match(prefix, name))

    @property
    def dtype(self) -> torch.dtype:
        """That of the largest tensor that is not quantised."""
        return max(self.tensors.values(), key=lambda stored: stored.nbytes * (stored.dtype.itemsize > 1)).dtype


def open_component(part: Part, path: Path, qkv_layout: str = "auto") -> Component:
    """`path` is a safetensors file, or the folder of one network."""
    # The official video VAE keeps its weights in source/ and its latent statistics one level up.
    header = read_tensors(path / "source" if (path / "source").is_dir() else path)
    naming = _recognised(part, path, header)
    tensors = {ours: stored for name, stored in header.tensors.items() if (ours := naming.translate(name))}
    schemes = take_schemes(path, tensors, header.metadata, naming)
    settings = _settings(part, path, header)
    config = READERS[part](HeaderView(path, tensors, settings))
    qkv, reason = _row_order(naming, path, header, settings, qkv_layout)

    digest = hashlib.sha256(repr((config, qkv, naming.gated, sorted(schemes.items()))).encode())
    for index, (name, stored) in enumerate(sorted(tensors.items())):
        digest.update(repr((name, stored.dtype, stored.shape)).encode())
        if index % 8 == 0:  # a sample of the values tells apart files that share a header, as FL2VA and Ref2VA do
            digest.update(stored.first_bytes(64))
    provenance = f"{naming.label} layout" + (f", {qkv.value} QKV ({reason})" if reason else "")
    provenance += "".join(f", {name}" for name in sorted({scheme.format for scheme in schemes.values()}))
    stamps = {file: file_stamp(file) for file in {stored.path for stored in tensors.values()}}
    return Component(
        part, path, config, tensors, schemes, header.metadata, qkv, naming.gated, provenance, digest.hexdigest(), stamps
    )


def _recognised(part: Part, path: Path, header: Header) -> Naming:
    naming = recognise(header.tensors)
    if naming is not None and naming.part is part:
        return naming
    if naming is not None:
        raise H3Error(
            f"{path} is H3's {naming.part.title}, not its {part.title}. Give it as {naming.part.value} instead."
        )
    what = "a LoRA, which goes in loras or the H3 LoRA node, and " * any("lora" in name for name in header.tensors)
    raise H3Error(f"{path} is {what}not MiniMax-H3's {part.title}. Choose a file such as {DEFAULT_FILES[part]}.")


def _settings(part: Part, path: Path, header: Header) -> Settings:
    folder = path if path.is_dir() else path.parent
    homes = [folder, folder / "source"] + ([folder.parent] if folder.name == "source" else [])
    # A single file may share its folder with another model's config.json, which its class gives away.
    settings = Settings.read(*(home / "config.json" for home in homes))
    classes = ("MiniMaxH3", "AutoencoderKLLegacy", "qwen3_vl")
    settings.sources = [
        (source, values)
        for source, values in settings.sources
        if path.is_dir()
        or any(name in str(values.get("_class_name", values.get("model_type", name))) for name in classes)
    ]
    if part is Part.TEXT_ENCODER:
        for home in (folder.parent / "processor", folder):
            settings.sources += Settings.read(home / "preprocessor_config.json", home / "processor_config.json").sources
            for_video = Settings.read(home / "video_preprocessor_config.json").sources  # with the pictures' key names
            settings.sources += [(source, {"video_processor": values}) for source, values in for_video]
    if part is Part.DIT and "config" in header.metadata:
        source = f"The config metadata in {path}"
        settings.sources.insert(0, (source, parse_json(header.metadata["config"], source).get("transformer", {})))
    return settings


def declared_order(path: Path, metadata: dict[str, str]) -> FusedOrder | None:
    known = {
        None: None,
        "stacked": FusedOrder.STACKED,
        "interleaved": FusedOrder.INTERLEAVED,
        "grouped": FusedOrder.INTERLEAVED,
    }
    if (declared := metadata.get("qkv_layout")) not in known:
        raise H3Error(
            f"{path} declares an unknown qkv_layout, {declared!r:.40}. Set qkv_layout to stacked or interleaved."
        )
    return known[declared]


def _row_order(naming: Naming, path: Path, header: Header, settings: Settings, override: str) -> tuple[FusedOrder, str]:
    """Official and ComfyUI transformers have the same names and shapes, so only provenance separates them."""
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
