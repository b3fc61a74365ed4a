"""The sizes that a job's prompt, keyframes and references will have once they are encoded. No network runs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..architecture import PUBLISHED_TEXT_ENCODER, DiTConfig, TextEncoderConfig
from ..geometry import AUDIO_HOP, CHUNK_FRAMES, CHUNK_LATENTS, PIXELS_PER_LATENT, TAIL_LATENTS, ClipShape
from ..inputs.conditions import PreparedInputs
from ..model.conditioning import Conditioning, KeyframeLatent, Modality, ReferenceLatent
from ..planner.job_time import Job
from ..planner.network_time import Networks
from ..planner.workload import Workload
from ..sampling.noise import latent_shapes
from .encode import shown_to_text_encoder, whole_chunks
from .params import ResolvedParams
from .workload import sparse_shares

PROMPT_TOKENS = 256  # assumed where the prompt has not been tokenised
CAPTION_TOKENS = 8  # about as many label a picture, a sound, or a group of a video's frames


@dataclass(frozen=True)
class EncodedSizes:
    conditioning: Conditioning  # its latents have shapes and no values
    shown_tokens: list[int]  # of each picture, or group of video frames, that the text encoder is shown
    encoded: list[ClipShape]  # what the video VAE encodes


def encoded_sizes(
    inputs: PreparedInputs, prompt_tokens: int, dit: DiTConfig, text_encoder: TextEncoderConfig | None
) -> EncodedSizes:
    """Without a text encoder's file, pictures count as they do for the published one."""
    shown = shown_to_text_encoder(inputs.keyframes, inputs.references)
    config = text_encoder or PUBLISHED_TEXT_ENCODER
    shown_tokens = [tokens for pixels in shown if pixels is not None for tokens in _vision_tokens(config, pixels)]
    captions = len(shown_tokens) + sum(pixels is None for pixels in shown)
    text_tokens = prompt_tokens + sum(shown_tokens) + CAPTION_TOKENS * captions

    keyframes = [KeyframeLatent(frame, _video_latents(dit, pixels)) for frame, pixels in inputs.keyframes.items()]
    if inputs.continuation is not None:  # the text encoder is not shown it
        overlap = inputs.continuation.shape
        video, audio = (torch.empty(size, device="meta") for size in latent_shapes(dit, overlap))
        keyframes.append(KeyframeLatent(0, video, audio))
    references = (
        ReferenceLatent(_video_latents(dit, reference.pixels), _audio_latents(dit, reference.sound))
        for reference in inputs.references
    )
    conditioning = Conditioning(
        torch.empty(text_tokens, dit.text_dim, device="meta"),
        torch.full((text_tokens,), Modality.TEXT),
        tuple(keyframes),
        references=tuple(references),
    )
    media = [*inputs.keyframes.values(), *(reference.pixels for reference in inputs.references)]
    return EncodedSizes(conditioning, shown_tokens, [_encoded_shape(pixels) for pixels in media if pixels is not None])


def planned_job(
    shape: ClipShape, sizes: EncodedSizes, params: ResolvedParams, networks: Networks, file_bytes: int, work: Workload
) -> Job:
    """Describe a whole job to the planner. `file_bytes` are the model's, without its LoRAs and ControlNets."""
    controlnets = {control.file.digest: control.file for control in params.controls}.values()
    added_bytes = sum(file.bytes_in("") for file in params.loras) + sum(file.bytes_in() for file in controlnets)
    return Job(
        shape=shape,
        networks=networks,
        file_bytes=file_bytes + added_bytes,
        text_tokens=len(sizes.conditioning.text),
        shown_tokens=sizes.shown_tokens,
        encoded=sizes.encoded + [shape] * sum(control.videos_to_encode for control in params.controls),
        sparse_shares=sparse_shares(work.pattern, params.schedule.sigmas[:-1], params.checkpoint.dit.blocks),
        cache=params.working_cache,
    )


def _vision_tokens(config: TextEncoderConfig, pixels: Tensor) -> list[int]:
    """Count the tokens of a picture, or of each group of a video's frames. Qwen3-VL resizes both into a range."""
    area = pixels.shape[-3] * pixels.shape[-2]
    pixels_per_token = (config.vision_patch * config.vision_merge) ** 2
    if pixels.ndim == 3:
        return [min(max(area, config.min_pixels), config.max_pixels) // pixels_per_token]
    groups = math.ceil(len(pixels) / config.vision_patch_frames)
    largest_area = config.max_video_pixels // (groups * config.vision_patch_frames)
    return [min(area, largest_area) // pixels_per_token] * groups


def _encoded_shape(pixels: Tensor) -> ClipShape:
    frames = 1 if pixels.ndim == 3 else len(whole_chunks(pixels))
    return ClipShape(width=pixels.shape[-2], height=pixels.shape[-3], frames=frames)


def _video_latents(dit: DiTConfig, pixels: Tensor | None) -> Tensor | None:
    if pixels is None:
        return None
    shape = _encoded_shape(pixels)
    chunks = math.ceil(shape.frames / CHUNK_FRAMES)
    frames = 1 if pixels.ndim == 3 else (chunks - 1) * CHUNK_LATENTS + TAIL_LATENTS
    size = shape.height // PIXELS_PER_LATENT, shape.width // PIXELS_PER_LATENT
    return torch.empty(1, dit.video_channels, frames, *size, device="meta")


def _audio_latents(dit: DiTConfig, sound: Tensor | None) -> Tensor | None:
    if sound is None:
        return None
    return torch.empty(1, dit.audio_channels, 2, math.ceil(sound.shape[-1] / AUDIO_HOP), device="meta")
