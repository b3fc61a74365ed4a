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
    """Return the vision tower's inputs, and how the tokenizer is to present each condition."""
    pictures = [pixels for pixels in shown if pixels is not None and pixels.ndim == 3]
    videos = [pixels for pixels in shown if pixels is not None and pixels.ndim == 4]
    inputs = (_pictures(config, pictures) if pictures else {}) | (_videos(config, videos) if videos else {})
    picture_grids = iter(inputs.get("image_grid_thw", ()))
    video_grids = iter(inputs.get("video_grid_thw", ()))
    presented: list[Presented] = []
    for pixels in shown:
        if pixels is None:
            presented.append(("Audio", []))
        elif pixels.ndim == 3:
            presented.append(("Picture", [("", _block_tokens(config, next(picture_grids)))]))
        else:
            tokens = _block_tokens(config, next(video_grids))
            presented.append(("Video", [(caption, tokens) for caption in _timestamps(config, len(pixels))]))
    return inputs, presented


def _block_tokens(config: TextEncoderConfig, grid: Tensor) -> int:
    _, height, width = grid.tolist()
    return int(height * width // config.vision_merge**2)


def _timestamps(config: TextEncoderConfig, frames: int) -> list[str]:
    """Each block of a video holds a group of frames, and is captioned with the time of their middle."""
    group = config.vision_patch_frames
    middles = [(first + min(first + group, frames) - 1) / 2 for first in range(0, frames, group)]
    return [f"<{middle / SHOWN_FPS:.1f} seconds>" for middle in middles]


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
    frames = []
    for video in videos:  # the processor refuses one that is shorter than a patch, so its last frame is repeated
        indices = torch.arange(max(len(video), config.vision_patch_frames)).clamp(max=len(video) - 1)
        frames.append(video[indices].permute(0, 3, 1, 2))
    features = Qwen3VLVideoProcessor(**_settings(config))(videos=frames, **options)
    return {name: features[name] for name in ("pixel_values_videos", "video_grid_thw")}
