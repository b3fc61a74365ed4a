"""Opens one network's files from their headers: recognises the layout, translates the names and infers the sizes."""

import hashlib
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..architecture import Config, Part
from ..errors import H3Error
from .comfy_folders import DEFAULT_FILES
from .files import read_weights
from .infer_config import READERS, HeaderView
from .json_config import Settings
from .key_maps import FusedOrder, Naming, networks_in
from .other_models import refuse_other_model
from .qkv_order import QKV_LAYOUTS as QKV_LAYOUTS
from .qkv_order import decide_qkv_order
from .quant.markers import take_schemes
from .quant.schemes import Scheme
from .safetensors_file import Header, Stored, file_stamp, parse_embedded_json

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
    notices: tuple[str, ...] = ()  # warnings about what had to be guessed, each saying what to set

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
    """Describe the network at `path`, which is one file or that network's folder. No weights are loaded."""
    # The official video VAE keeps its weights in source/ and its latent statistics one level up.
    header = read_weights(path / "source" if (path / "source").is_dir() else path)
    return component_of(part, path, header, _require_naming(part, path, header), READERS[part], qkv_layout)


def component_of(
    part: Part,
    path: Path,
    header: Header,
    naming: Naming,
    read_config: Callable[[HeaderView], Config],
    qkv_layout: str = "auto",
) -> Component:
    """Describe a network whose header has been read and whose layout is known."""
    tensors = {}
    for name, stored in header.tensors.items():
        if internal_name := naming.translate(name):
            tensors[internal_name] = stored
    refuse_other_model(part, path, tensors)
    schemes = take_schemes(path, tensors, header.metadata, naming)
    settings = _read_settings(part, path, header)
    config = read_config(HeaderView(path, tensors, schemes, settings))
    qkv = decide_qkv_order(naming, path, header, settings, qkv_layout)

    provenance = [f"{naming.label} layout"]
    if qkv.reason:
        provenance.append(f"{qkv.order.value} QKV ({qkv.reason})")
    provenance += sorted({scheme.label for scheme in schemes.values()})
    drawbacks = {scheme.label: scheme.drawback for scheme in schemes.values() if scheme.drawback}
    slow = [f"{path.name} has {label} layers, {drawback}." for label, drawback in drawbacks.items()]
    files = {stored.path for stored in tensors.values()}
    return Component(
        part=part,
        path=path,
        config=config,
        tensors=tensors,
        schemes=schemes,
        metadata=header.metadata,
        qkv=qkv.order,
        swiglu_order=naming.swiglu_order,
        provenance=", ".join(provenance),
        digest=_digest((config, qkv.order, naming.swiglu_order, sorted(schemes.items())), tensors),
        stamps={file: file_stamp(file) for file in files},
        notices=(*header.notices, *qkv.notices(path), *slow),
    )


def _digest(description: object, tensors: dict[str, Stored]) -> str:
    """Hash the description, every tensor's name, dtype and shape, and a sample of the values."""
    digest = hashlib.sha256(repr(description).encode())
    for name, stored in sorted(tensors.items()):
        digest.update(repr((name, stored.dtype, stored.shape)).encode())
        # The sample tells apart files that share a header, as a model and its fine-tune do. It goes by name, because a
        # fixed stride would meet the same few layers of every block.
        if zlib.crc32(name.encode()) % 5 == 0:
            digest.update(stored.first_bytes(64))
    return digest.hexdigest()


def _require_naming(part: Part, path: Path, header: Header) -> Naming:
    """Return the file's layout, or raise an error that says what the file holds instead of `part`."""
    networks = networks_in(header.tensors)
    if part in networks:
        return networks[part]
    if networks:
        other = next(iter(networks))
        raise H3Error(f"{path} is H3's {other.title}, not its {part.title}. Give it as {other.value} instead.")
    refuse_other_model(part, path, header.tensors)
    is_lora = any("lora" in name for name in header.tensors)
    hint = "a LoRA, which goes in loras or the H3 LoRA node, and " if is_lora else ""
    raise H3Error(f"{path} is {hint}not MiniMax-H3's {part.title}. Choose a file such as {DEFAULT_FILES[part]}.")


def _read_settings(part: Part, path: Path, header: Header) -> Settings:
    """Gather the JSON configuration that comes with a network, from the files around it and from its metadata."""
    folder = path if path.is_dir() else path.parent
    config_files = [folder / "config.json", folder / "source" / "config.json"]
    if folder.name == "source":
        config_files.append(folder.parent / "config.json")
    sources = Settings.read(*config_files).sources
    if not path.is_dir():  # a single file may share its folder with another model's config.json
        sources = [(source, values) for source, values in sources if not _describes_another_model(values, header)]
    sources.insert(0, (f"The metadata of {path}", header.settings))
    if part is Part.TEXT_ENCODER:
        for place in (folder.parent / "processor", folder):
            sources += Settings.read(place / "preprocessor_config.json", place / "processor_config.json").sources
            # The video's settings have the same keys as the images', so they go under a key of their own.
            for source, values in Settings.read(place / "video_preprocessor_config.json").sources:
                sources.append((source, {"video_processor": values}))
    if part is Part.DIT and "config" in header.metadata:
        source = f"The config metadata in {path}"
        sources.insert(0, (source, parse_embedded_json(header.metadata["config"], source).get("transformer", {})))
    if (key := f"minimax_h3_{part.value}") in header.metadata:  # where ComfyUI's VAEs repeat their latent statistics
        source = f"The {key} metadata in {path}"
        values = parse_embedded_json(header.metadata[key], source)
        sources.append((source, {name: values.get(name) for name in ("latents_mean", "latents_std")}))
    return Settings(sources)


def _describes_another_model(config: dict[str, Any], header: Header) -> bool:
    """Return whether a config.json names a class that is none of H3's, or is for a Qwen3-VL of another size."""
    match config:
        case {"text_config": {"hidden_size": int(width)}}:
            if not any(stored.shape == (width,) for stored in header.tensors.values()):
                return True
    for key in ("_class_name", "model_type"):
        if key in config:
            return not any(name in str(config[key]) for name in _H3_CLASS_NAMES)
    return False
