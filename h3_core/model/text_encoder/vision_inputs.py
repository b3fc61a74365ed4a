"""Pictures and videos as Qwen3-VL takes them, through transformers' own processors."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ...architecture import TextEncoderConfig

SHOWN_FPS = 2

Presented = tuple[str, list[tuple[str, int]]]  # a condition's kind, and the caption and tokens of each of its blocks


def vision_inputs(
    config: TextEncoderConfig, shown: Sequence[Tensor | None]
) -> tuple[dict[str, Tensor], list[Presented]]:
    pictures, videos = ([own for own in shown if own is not None and own.ndim == ndim] for ndim in (3, 4))
    inputs = (_pictures(config, pictures) if pictures else {}) | (_videos(config, videos) if videos else {})
    grids = {ndim: iter(inputs.get(f"{kind}_grid_thw", ())) for ndim, kind in ((3, "image"), (4, "video"))}
    presented: list[Presented] = []
    for own in shown:
        if own is None:
            presented.append(("Audio", []))
            continue
        tokens, group = int(next(grids[own.ndim])[1:].prod()) // config.vision_merge**2, config.vision_patch_frames
        if own.ndim == 3:
            presented.append(("Picture", [("", tokens)]))
        else:  # each block holds a group of frames, and is captioned with the time of their middle
            middles = [(first + min(first + group, len(own)) - 1) / 2 for first in range(0, len(own), group)]
            presented.append(("Video", [(f"<{middle / SHOWN_FPS:.1f} seconds>", tokens) for middle in middles]))
    return inputs, presented


def _settings(config: TextEncoderConfig) -> dict[str, Any]:
    return {
        "patch_size": config.vision_patch,
        "temporal_patch_size": config.vision_patch_frames,
        "merge_size": config.vision_merge,
        "image_mean": list(config.pixel_mean),
        "image_std": list(config.pixel_std),
    }


def _pictures(config: TextEncoderConfig, pictures: Sequence[Tensor]) -> dict[str, Tensor]:
    from transformers import Qwen2VLImageProcessor

    # In the call, because transformers 4.57 discards a size given to the constructor.
    size = {"shortest_edge": config.min_pixels, "longest_edge": config.max_pixels}
    images = [Image.fromarray(picture.numpy()) for picture in pictures]
    features = Qwen2VLImageProcessor(**_settings(config))(images=images, size=size, return_tensors="pt")
    return {name: features[name] for name in ("pixel_values", "image_grid_thw")}


def _videos(config: TextEncoderConfig, videos: Sequence[Tensor]) -> dict[str, Tensor]:
    from transformers import Qwen3VLVideoProcessor

    size = {"shortest_edge": config.min_video_pixels, "longest_edge": config.max_video_pixels}
    options: dict[str, Any] = {"size": size, "do_sample_frames": False, "return_tensors": "pt"}
    if hasattr(Qwen3VLVideoProcessor, "cap_pixels_per_frame"):  # its default is announced to change
        options["cap_pixels_per_frame"] = False
    group = config.vision_patch_frames  # it refuses a video shorter than that
    frames = [own[torch.arange(max(len(own), group)).clamp(max=len(own) - 1)].permute(0, 3, 1, 2) for own in videos]
    features = Qwen3VLVideoProcessor(**_settings(config))(videos=frames, **options)
    return {name: features[name] for name in ("pixel_values_videos", "video_grid_thw")}
