"""Training the transformer by flow matching, on every small size, with and without a keyframe or a continuation.

It is trained with heads of 32 channels, at a quarter of the cost, and `export` widens them to H3's 128.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import MiniMaxH3Transformer3DModel
from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep
from einops import rearrange
from torch import Tensor, nn

from h3_core.checkpoint.demo import COLOURS
from h3_core.geometry import FPS

from . import codes
from .optimise import minimise
from .prompts import AUDIO_TAG, VIDEO_TAG, WIDTH, Prompts
from .scene import Ball

HIDDEN, HEADS, HEAD_DIM = 128, 8, 32
FREQUENCIES = (1, 2, 3, 5)  # which of H3's 16 RoPE frequencies the narrow heads have
VIDEO_SHIFT, AUDIO_SHIFT = 12, 3
BATCH_TOKENS = 620
CONDITION_NOISE = 0.15  # stands for the encoders' errors

# Width, height, latent frames, and how often that is drawn. Large clips are costly, so they are rare.
SIZES = [
    (64, 64, 2, 2), (64, 64, 7, 5), (96, 64, 7, 12), (96, 64, 12, 6), (96, 64, 22, 2),
    (128, 96, 2, 3), (128, 96, 7, 22), (128, 96, 12, 8), (128, 96, 17, 2), (96, 96, 7, 4),
    (96, 128, 7, 3), (160, 96, 7, 8), (128, 128, 7, 3), (192, 128, 7, 7), (224, 128, 7, 3),
    (256, 160, 7, 4), (192, 192, 7, 1), (320, 192, 2, 4), (320, 192, 7, 6), (352, 192, 7, 3),
    (320, 192, 12, 1), (352, 192, 12, 1), (320, 192, 1, 1), (128, 96, 1, 1), (96, 64, 37, 1),
]  # fmt: skip


def narrow_transformer() -> Any:
    """Return the demo's transformer with narrow heads, and with only the latent channels that are used."""
    model: Any = MiniMaxH3Transformer3DModel(
        num_attention_heads=HEADS,
        attention_head_dim=HEAD_DIM,
        hidden_size=HIDDEN,
        num_layers=3,
        num_refiner_layers=1,
        ffn_dim=256,
        in_channels=codes.VIDEO_CHANNELS,
        audio_in_channels=codes.AUDIO_CHANNELS,
        text_dim=WIDTH,
        time_embed_hidden_dim=64,
        time_embed_dim=32,
        rope_freq_dim=len(FREQUENCIES),
    )
    model.rope.inv_freq = 10_000 ** (-torch.tensor(FREQUENCIES) / 16)
    with torch.no_grad():
        for block in model.transformer_blocks:
            block.adaln_proj.linear.weight.zero_()
            _, _, attention_gate, _, _, feed_forward_gate = (
                block.adaln_proj.linear.bias.zero_().view(3, 6, -1).unbind(1)
            )
            attention_gate.fill_(0.5)
            feed_forward_gate.fill_(0.5)
            block.attn.norm_q.weight.fill_(1.5)
        for projection in (model.proj_in, model.audio_proj_in):  # a large constant keeps the norms nearly linear
            projection.bias.normal_()
        for projection in (model.proj_out, model.audio_proj_out, model.norm_out.linear):
            projection.weight.zero_()
    return model


@dataclass(frozen=True)
class Size:
    width: int
    height: int
    latent_frames: int

    @property
    def audio_length(self) -> int:
        frames = int(codes.frames_of(self.latent_frames).max()) + 1
        return round(frames / FPS * 40)

    @property
    def frame_tokens(self) -> int:
        return self.width * self.height // 32**2


def tokens_of(balls: list[Ball], size: Size) -> tuple[Tensor, Tensor]:
    """Return the clean video tokens [batch, n, 24] and audio tokens [batch, m, 2]."""
    video = torch.stack([codes.video_code(ball, size.width, size.height, size.latent_frames) for ball in balls])
    audio = torch.stack([codes.audio_code(ball, size.audio_length) for ball in balls])
    return rearrange(video, "b c t (h p) (w q) -> b (t h w) (c p q)", p=2, q=2), rearrange(
        audio, "b s c t -> b (s t) c"
    )


def predict(
    model: Any,
    size: Size,
    text: tuple[Tensor, Tensor],
    noisy: tuple[Tensor, Tensor],
    sigmas: tuple[float, float],
    guide: tuple[Tensor, Tensor],
) -> tuple[Tensor, Tensor]:
    """Return the noisy video and audio tokens' velocities. `guide` has the clean tokens that start the clip."""
    states, tags = text
    layout = MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        tags,
        size.latent_frames,
        size.height // 16,
        size.width // 16,
        size.audio_length,
        (1, 2, 2),
        2,
        AUDIO_TAG,
        VIDEO_TAG,
    )
    text_positions, audio_positions, video_positions = layout[0].split(
        [len(tags), noisy[1].shape[1], noisy[0].shape[1]]
    )
    # A guide at frame 0 has the positions of the tokens that it stands for.
    guide_audio_positions = audio_positions.view(2, -1, 3)[:, : guide[1].shape[1] // 2].flatten(0, 1)
    positions = (
        text_positions,
        video_positions[: guide[0].shape[1]],
        guide_audio_positions,
        audio_positions,
        video_positions,
    )
    lengths = torch.tensor([len(part) for part in positions])
    rows = torch.arange(int(lengths.sum())).split(lengths.tolist())
    video, audio = model(
        hidden_states=torch.cat((guide[0], noisy[0]), dim=1),
        audio_hidden_states=torch.cat((guide[1], noisy[1]), dim=1),
        encoder_hidden_states=states,
        timestep=torch.tensor([1 - sigmas[0], 1 - sigmas[1], 0.999, 1.0]),
        timestep_indices=torch.tensor([0, 2, 3, 1, 0]).repeat_interleave(lengths),
        token_tags=torch.cat(
            (tags, torch.tensor([VIDEO_TAG, AUDIO_TAG, AUDIO_TAG, VIDEO_TAG]).repeat_interleave(lengths[1:]))
        ),
        position_ids=torch.cat(positions),
        video_indices=torch.cat((rows[1], rows[4])),
        audio_indices=torch.cat((rows[2], rows[3])),
        text_indices=rows[0],
        return_dict=False,
    )
    return video[:, guide[0].shape[1] :], audio[:, guide[1].shape[1] :]


def shifted(u: float, shift: float) -> float:
    return shift * u / (1 + (shift - 1) * u)


def guide_of(clean: tuple[Tensor, Tensor], size: Size, latent_frames: int) -> tuple[Tensor, Tensor]:
    """Return the start of a clip: nothing, a keyframe, or several latent frames with their audio."""
    audio_length = Size(size.width, size.height, latent_frames).audio_length if latent_frames > 1 else 0
    audio = clean[1].unflatten(1, (2, -1))[:, :, :audio_length].flatten(1, 2)
    return clean[0][:, : latent_frames * size.frame_tokens], audio


class Hints(nn.Module):
    """Extra losses, which ask the blocks for what a token must know. They speed training up, and are then dropped."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.place = nn.Linear(HIDDEN, 3)
        self.scene = nn.Linear(HIDDEN, 4 + len(COLOURS))
        self._states: list[Tensor] = []
        for block in model.transformer_blocks[:2]:
            block.register_forward_hook(lambda module, inputs, output: self._states.append(output))

    def forward(self, balls: list[Ball], size: Size) -> Tensor:
        """After the first block a video token should know its place, and after the second every token the scene."""
        *_, first, second = self._states
        self._states.clear()
        side = math.sqrt(size.width * size.height)
        down, across = ((torch.arange(16, length, 32) - length / 2) / side for length in (size.height, size.width))
        frame, y, x = torch.cartesian_prod(codes.frames_of(size.latent_frames).float().mean(1), down, across).T
        place = torch.stack((4 * y, 3 * x, torch.full_like(x, 2 * math.log(side / 128))), dim=-1)
        seconds = torch.cat(((torch.arange(size.audio_length).repeat(2) + 0.5) / 40, frame / FPS))

        def scene_of(ball: Ball) -> Tensor:
            angle = 2 * math.pi * ball.phase_at(seconds)
            ball_x = (ball.centre(size.width, size.height, frame[:1])[0] - size.width / 2) / side
            nearness = F.pad(2 * torch.exp(-((x - ball_x) / 0.2).square()), (2 * size.audio_length, 0))
            constants = torch.tensor([3 * ball.across - 1.5, *(float(ball.colour == name) for name in COLOURS)])
            return torch.cat(
                (torch.stack((angle.cos(), angle.sin(), nearness), -1), constants.expand(len(angle), -1)), -1
            )

        def read(head: nn.Linear, states: Tensor, tokens: int) -> Tensor:
            return head(F.rms_norm(states[:, -tokens:], (HIDDEN,)))

        place_error = (read(self.place, first, len(place)) - place).square().mean()
        return 0.5 * place_error + F.mse_loss(
            read(self.scene, second, len(seconds)), torch.stack([*map(scene_of, balls)])
        )


def _loss(model: Any, prompts: Prompts, hints: Hints) -> Tensor:
    size = Size(*SIZES[int(torch.tensor([float(row[3]) for row in SIZES]).multinomial(1))][:3])
    choices = [frames for frames in (0, 0, 0, 0, 1, 1, 1, 2, 2, 7, 12) if frames < size.latent_frames]
    guide_frames = choices[int(torch.randint(len(choices), ()))]
    tokens = (size.latent_frames + guide_frames) * size.frame_tokens + 2 * size.audio_length + 30
    balls = [Ball.random() for _ in range(max(1, BATCH_TOKENS // tokens))]
    named = [ball.colour if torch.rand(()) < (0.4 if guide_frames else 0.7) else None for ball in balls]
    text = prompts(named, with_picture=guide_frames == 1 and bool(torch.rand(()) < 0.8))

    clean = tokens_of(balls, size)
    video_guide, audio_guide = (
        x + CONDITION_NOISE * torch.rand(()) * torch.randn_like(x) for x in guide_of(clean, size, guide_frames)
    )
    u = min(1.0, 0.03 + float(torch.rand(())))
    sigmas = shifted(u, VIDEO_SHIFT), shifted(u, AUDIO_SHIFT)
    video_noise, audio_noise = (torch.randn_like(x) for x in clean)
    noisy = clean[0].lerp(video_noise, sigmas[0]), clean[1].lerp(audio_noise, sigmas[1])
    video, audio = predict(model, size, text, noisy, sigmas, (video_guide, audio_guide))
    video_error, audio_error = F.mse_loss(video, clean[0] - video_noise), F.mse_loss(audio, clean[1] - audio_noise)
    return 4 * video_error + 0.5 * audio_error + 0.4 * hints(balls, size)


def train(steps: int) -> dict[str, Tensor]:
    """Return the narrow transformer's weights, with the text encoder's embeddings under `prompts.`."""
    model, prompts = narrow_transformer(), Prompts()
    hints = Hints(model)
    parameters = [*model.parameters(), *prompts.parameters(), *hints.parameters()]
    matrices = [x for name, x in model.transformer_blocks.named_parameters() if x.ndim == 2 and "adaln" not in name]
    minimise("transformer", lambda: _loss(model, prompts, hints), steps, 4e-3, parameters, matrices, accumulate=3)
    return dict(model.state_dict()) | prompts.state_dict(prefix="prompts.")
