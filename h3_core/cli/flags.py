"""The flags that commands share, as tables of `add_argument` options.

A flag has the name of the Python argument that it sets. `options.py` turns the parsed flags into those arguments.
"""

import argparse
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ..architecture import Part
from ..attention.sparse.config import METHODS, SINKS, SOL, SparseConfig
from ..cache.config import PRESETS
from ..checkpoint.fasth3 import HEAD_LAYOUTS
from ..checkpoint.loras import Lora
from ..engine.execution import ATTENTIONS, DTYPES, FAST
from ..inputs.conditions import Keyframe
from ..inputs.continuation import Continuation
from ..inputs.references import OFFICIAL_SHORT_EDGE, Reference
from ..media.formats import DEFAULT_QUALITY, QUALITIES
from ..parallel.mesh import TRANSPORTS
from ..planner.search import EXCHANGE_CHOICES
from ..rpc.auth import LISTEN_VARIABLE
from ..runtime.devices import EXAMPLES, REMOTE
from ..sampling.samplers import DEFAULT_SAMPLER, SAMPLERS
from ..sampling.schedule import AUDIO_SHIFT, STEPS, VIDEO_SHIFT
from ..weights import folders
from ..weights.component import QKV_LAYOUTS
from .control_flags import CONTROL

Flags = dict[str, dict[str, Any]]
LINK_GB = 12.0
NETWORK_GB = 1.25
MODEL_HELP = "a MiniMax-H3 or models folder, a transformer file, or demo, which shows a ball that bounces"


def add_groups(parser: argparse.ArgumentParser, **groups: Flags) -> None:
    """Add each table of flags to a command, under its own heading in the help."""
    for title, flags in groups.items():
        group = parser.add_argument_group(title)
        for name, options in flags.items():
            group.add_argument(f"--{name.replace('_', '-')}", **options)


def given(arguments: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    """Return the values of those flags in a table that the user gave, so that the others keep Python's defaults."""
    return {name: value for name, value in vars(arguments).items() if name in flags and value is not None}


def _parse_numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def _parse_keyframe(text: str) -> Keyframe:
    """Parse IMAGE[@FRAME]. An @ that no number follows is part of the file's name."""
    path, _, frame = text.rpartition("@")
    if path and frame.removeprefix("-").isdecimal():
        return Keyframe(path, int(frame))
    return Keyframe(text)


def _parse_reference(kind: str, text: str) -> Callable[[], Reference]:
    """Parse FILE[@SHORT_EDGE] into a function that makes the reference.

    The reference is made after parsing, so that a bad value gets its own message instead of argparse's.
    """
    if kind == "audio":
        return partial(Reference.audio, text)
    make = Reference.image if kind == "image" else Reference.video
    path, _, short_edge = text.rpartition("@")
    if path and short_edge.isdecimal():
        return partial(make, path, short_edge=int(short_edge))
    return partial(make, text)


def _parse_continuation(text: str) -> Callable[[], Continuation]:
    """Parse FILE[@FRAMES] into a function that makes the continuation, for the same reason."""
    path, _, frames = text.rpartition("@")
    return partial(Continuation, path, int(frames)) if path and frames.isdecimal() else partial(Continuation, text)


def _parse_mask(text: str) -> float | str:
    """Parse a number, or else take the text as a file's name."""
    try:
        return float(text)
    except ValueError:
        return text


def _parse_lora(text: str) -> Lora:
    """Parse FILE[@STRENGTH[,ALPHA][,QKV_LAYOUT]]."""
    match = re.fullmatch(r"(.+)@([-+]?[0-9]*\.?[0-9]+)(?:,([0-9]*\.?[0-9]+))?(?:,([a-z]+))?", text)
    if not match:
        return Lora(text)
    path, strength, alpha, qkv_layout = match.groups()
    return Lora(path, float(strength), float(alpha) if alpha else None, qkv_layout or "auto")


def _reference_flag(kind: str, summary: str) -> dict[str, Any]:
    """Describe the flag for one kind of reference. All three append to one list, which keeps their order."""
    return {
        "type": partial(_parse_reference, kind),
        "action": "append",
        "dest": "references",
        "metavar": "FILE" if kind == "audio" else "FILE[@SHORT_EDGE]",
        "help": f"{summary}; references keep their order",
    }


def _sparse_flag(setting: str, summary: str, **options: Any) -> Flags:
    """Describe the flag for one setting of SparseConfig."""
    default = vars(SparseConfig())[setting] or "none"
    return {f"sparse_{setting}": options | {"help": f"{summary} (default: {default})"}}


PARTS: Flags = {
    part.value: {"help": "file or folder (default: the model folder's own)"} for part in Part if part is not Part.DIT
}
LORA: Flags = {
    "lora": {
        "type": _parse_lora,
        "action": "append",
        "dest": "loras",
        "metavar": "FILE[@STRENGTH[,ALPHA][,QKV_LAYOUT]]",
        "help": "may repeat; a Turbo LoRA brings its steps and shifts; QKV_LAYOUT is stacked or interleaved",
    }
}
FILES: Flags = {
    **PARTS,
    "tokenizer": {"help": "folder (default: found beside the text encoder or in ComfyUI)"},
    "variant": {"choices": folders.VARIANTS, "help": "which of a folder's two transformers to use"},
    "qkv_layout": {"choices": QKV_LAYOUTS, "help": "row order of a single transformer file"},
    "head_layout": {"choices": HEAD_LAYOUTS, "help": "how a PDD checkpoint stores its heads"},
}
EMBEDDINGS: Flags = {
    "embeddings": {"action": "append", "metavar": "FOLDER", "help": "where a prompt's embedding:NAME is; may repeat"}
}
DEVICES: Flags = {
    "devices": {"help": f"{EXAMPLES}; add '{REMOTE}' for each device that another machine brings"},
    "listen": {"metavar": "HOST:PORT", "help": f"where remote devices join (default: ${LISTEN_VARIABLE})"},
}
PRECISION: Flags = {"dtype": {"choices": DTYPES, "help": "precision of the networks"}}
LAYOUT: Flags = {
    "ulysses": {"type": int, "help": "ranks that share the attention heads (default: planned)"},
    "ring": {"type": int, "help": "ranks that pass keys and values round (default: planned)"},
    "tensor": {"type": int, "help": "ranks that share the weights (default: planned)"},
    "shares": {"help": "each device's part of the work, like 3,2 (default: planned)"},
    "exchange": {"choices": EXCHANGE_CHOICES, "help": "what Ulysses sends (default: auto, the fewest bytes)"},
    "head_chunks": {"type": int, "help": "groups of heads that Ulysses sends behind compute (default: planned)"},
    "attention": {"choices": ATTENTIONS, "help": "auto takes the fastest exact backend"},
    "fast": {
        "action": "store_const",
        "const": FAST,
        "dest": "attention",
        "help": "short for --attention fast: int8 attention with Sol, or the nearest that the devices have; inexact",
    },
    "transport": {"choices": TRANSPORTS, "help": "how ranks exchange tensors"},
    "memory": {"help": "each device's budget, like 14GiB or 14GiB,22GiB (default: what is free)"},
    **PRECISION,
}
DECODING: Flags = {name: LAYOUT[name] for name in ("attention", "transport", "memory", "dtype")}
SIZE: Flags = {
    "width": {"type": int, "help": "pixels; give with --height"},
    "height": {"type": int, "help": "pixels; give with --width"},
    "aspect_ratio": {"help": "like 16:9, or auto: the first keyframe's, else 16:9"},
    "short_edge": {"type": int, "help": "pixels (default: 768)"},
    "frames": {"type": int, "help": "at 24 a second, rounded up to 17k+5"},
    "seconds": {"type": float, "help": "in place of --frames (default: 5)"},
}
CONDITIONS: Flags = {
    "keyframe": {
        "type": _parse_keyframe,
        "action": "append",
        "metavar": "IMAGE[@FRAME]",
        "help": "frame 0 by default, -1 for the last; may repeat",
    },
    "continuation": {
        "type": _parse_continuation,
        "action": "append",
        "dest": "continuations",
        "metavar": "FILE[@FRAMES]",
        "help": "a video or saved latents, whose last 5, 22 or 39 frames start this clip (default: 22)",
    },
    "reference_image": _reference_flag(
        "image", f"<Picture i>; shrunk to the clip's area, or officially at {OFFICIAL_SHORT_EDGE}"
    ),
    "reference_video": _reference_flag("video", "<Video k>, and its sound as <Audio j>"),
    "reference_audio": _reference_flag("audio", "<Audio j>"),
}
EDIT: Flags = {
    "source": {"metavar": "FILE", "help": "a video, picture or saved latents to start from; it sets size and length"},
    "denoise": {"type": float, "help": "how much of the source changes, from above 0 to 1 (default: 1)"},
    "mask": {
        "type": _parse_mask,
        "metavar": "FILE",
        "help": "a picture or video that is white where the source changes; or 0 to keep the whole picture",
    },
    "soundtrack": {"metavar": "FILE", "help": "a sound that the clip keeps; or the word source, for the source's own"},
}
GUIDANCE: Flags = {
    "negative_prompt": {"help": "what to steer away from; it needs --cfg"},
    "cfg": {"type": float, "help": "the guidance scale; any but 1 doubles each step's work (default: 1)"},
}
OUTPUT: Flags = {
    "quality": {
        "choices": QUALITIES,
        "help": f"of the saved file (default: {DEFAULT_QUALITY}, where there is a choice)",
    },
    "bit_depth": {"type": int, "help": "of the saved picture, such as 8 or 10, or of a WAV's sound"},
}
KEEP: Flags = {
    "save_latents": {"metavar": "FILE", "help": "also save the latents, to decode, continue or refine them later"},
    "resume": {"metavar": "FILE", "help": "where each step is kept and the run goes on from (default: by the output)"},
}
SAMPLING: Flags = {
    "steps": {"type": int, "help": f"default: the LoRA's or the checkpoint's, else {STEPS}"},
    "seed": {"type": int, "help": "default: 0"},
    "sampler": {"choices": SAMPLERS, "help": f"default: {DEFAULT_SAMPLER}"},
    "video_shift": {"type": float, "help": f"default: the LoRA's or the checkpoint's, usually {VIDEO_SHIFT:g}"},
    "audio_shift": {"type": float, "help": f"default: the LoRA's or the checkpoint's, usually {AUDIO_SHIFT:g}"},
    "sigmas": {"type": _parse_numbers, "help": "the video's schedule itself, like 1,0.9,0.6,0"},
    "vsa_sparsity": {"type": float, "help": "the share of tiles that sparse attention skips (default: as trained)"},
    "vsa_ref_keep_rate": {
        "type": float,
        "help": "the share of a reference video's that it keeps (default: as trained)",
    },
    "vsa_tile_size": {"type": int, "help": "64, 128 or 256, for a model that does not record it"},
}
CACHE: Flags = {
    "cache": {
        "choices": PRESETS,
        "nargs": "?",
        "const": "balanced",
        "help": "skip blocks in steps that change little; any flag below changes the preset (default: balanced)",
    },
    "cache_fn": {"type": int, "help": "first blocks, which always run"},
    "cache_bn": {"type": int, "help": "last blocks, which always run"},
    "cache_warmup": {"type": int, "help": "first steps, which are always computed"},
    "cache_threshold": {"type": float, "help": "a step that changes less than this is reused"},
    "cache_max_consecutive": {"type": int, "help": "the most steps reused in a row; -1 for no cap"},
    "cache_taylor_order": {"type": int, "help": "0 repeats the last result; more extrapolates it"},
    "cache_mask": {"help": "fixes the steps: 1 to compute and 0 to reuse, like 1111010101"},
    "cache_audio_check": {"action": argparse.BooleanOptionalAction, "help": "judge the sound apart (default: yes)"},
    "cache_window": {"type": float, "help": "after the warm-up, spectrum computes one step in this many"},
    "cache_window_growth": {"type": float, "help": "added to spectrum's window after each computed step"},
}
SPARSE: Flags = {
    "sparse": {
        "choices": METHODS,
        "nargs": "?",
        "const": SOL,
        "help": f"attend exactly to only the tiles that matter; any flag below also turns it on (default: {SOL})",
    },
    **_sparse_flag("tau", "for sol; higher is sparser", type=float),
    **_sparse_flag("keep", "for the other methods: the share of the tiles that is kept", type=float),
    **_sparse_flag("start", "the share of the schedule after which attention turns sparse", type=float),
    **_sparse_flag("end", "the share of the schedule after which it turns dense again", type=float),
    **_sparse_flag("dense_blocks", "blocks that stay dense, like 0,1,47-49"),
    **_sparse_flag("min_tokens", "a shorter sequence stays dense", type=int),
    **_sparse_flag("extra_tokens", "single high-scoring keys that each tile also attends to", type=int),
    **_sparse_flag("sinks", "how text, sound and references stay exact", choices=SINKS),
}
DESCRIBED: Flags = {
    "cards": {
        "metavar": "COUNTxGIB@TFLOPS",
        "help": "describe hardware instead of measuring it, like 2x80@700 or 1x32@209,1x24@165",
    },
    "link": {"type": float, "help": f"GB/s that a described card can send (default: {LINK_GB:g}, about PCIe 4)"},
    "int8_ratio": {"type": float, "help": "a described card's int8 matmul rate, as a multiple of its TFLOPS"},
    "attention_ratio": {"type": float, "help": "the same for the dense attention kernel that --attention chooses"},
    "ram": {"type": float, "help": "GiB of host memory in each described machine"},
    "machines": {"type": int, "help": "how many machines the described cards are spread over (default: 1)"},
    "network": {
        "type": float,
        "help": f"GB/s that a described card can send to another machine (default: {NETWORK_GB:g})",
    },
}
JOB = {  # the tables that describe one clip's job, by their headings in the help
    "files": FILES | LORA | EMBEDDINGS,
    "size": SIZE,
    "conditions": CONDITIONS,
    "control": CONTROL,
    "sampling": SAMPLING,
    "sparse": SPARSE,
    "cache": CACHE,
    "pool": DEVICES | LAYOUT,
}
