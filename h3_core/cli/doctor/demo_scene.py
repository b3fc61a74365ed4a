"""Watching and listening to a clip of the demo model, which should show one ball that bounces with a tone."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...checkpoint.demo import COLOURS, RADIUS
from ...geometry import FPS, SAMPLE_RATE

NEIGHBOURS = 7  # frames on each side of a bounce or a tone in which there is no other
EDGE = 3  # frames at each end of a clip in which a bounce cannot be told from a ball that is about to bounce
SYNC_FRAMES = 2  # how far a tone may be from its bounce


@dataclass(frozen=True)
class Scene:
    """What a clip shows and plays."""

    colour: str
    in_ball: float  # the share of all the light that falls within one ball's outline
    track: Tensor  # [frames, (x, y)]: the light's centre, in pixels
    across: float  # the ball's place, from 0 at the left edge to 1 at the right
    bounces: list[int]  # the frames in which it is lowest
    tones: list[int]  # the frames in which a tone is loudest
    pan: float  # the sound's place, from 0 to 1

    def faults(self, colour: str) -> list[str]:
        """Say what is wrong with the clip, for a prompt that asked for `colour`."""
        inner = range(EDGE + SYNC_FRAMES, len(self.track) - EDGE - SYNC_FRAMES)

        def unmatched(these: list[int], those: list[int]) -> bool:
            return any(all(abs(one - other) > SYNC_FRAMES for other in those) for one in these if one in inner)

        if self.in_ball < 0.8:
            return ["it shows no ball"]
        checks = {
            f"the ball is not {colour}": self.colour != colour,
            "the ball does not bounce": not self.bounces,
            "a bounce has no tone": unmatched(self.bounces, self.tones),
            "a tone has no bounce": unmatched(self.tones, self.bounces),
            "the sound is not where the ball is": not abs(self.pan - self.across) < 0.25,
        }
        return [fault for fault, found in checks.items() if found]

    def __str__(self) -> str:
        def listed(frames: list[int]) -> str:
            return ", ".join(map(str, frames)) or "none"

        return (
            f"a {self.colour} ball, {self.across:.0%} of the way across; bounces at frames {listed(self.bounces)}; "
            f"tones at frames {listed(self.tones)}, panned {self.pan:.0%} of the way across"
        )


def watch(video: Tensor, audio: Tensor) -> Scene:
    """Describe frames [T, H, W, 3] and their sound [2, N]."""
    frames, height, width, _ = video.shape
    light = video.amax(-1)
    places = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(-1) + 0.5  # [pixels, (x, y)]
    weights = light.flatten(1).square()
    track = weights @ places / weights.sum(1, keepdim=True).clamp(min=1e-9)
    radius = RADIUS * (width * height) ** 0.5
    near = torch.cdist(track, places) < 1.5 * radius
    likeness = F.cosine_similarity(torch.tensor(list(COLOURS.values())), video.mean((0, 1, 2))[None])

    loudness = F.adaptive_avg_pool1d(F.pad(audio, (0, frames * SAMPLE_RATE // FPS - audio.shape[1])).square(), frames)
    left, right = audio.norm(dim=1)
    lowest = _peaks(track[:, 1], least=float(track[:, 1].min()) + radius)
    return Scene(
        colour=list(COLOURS)[int(likeness.argmax())],
        in_ball=float((weights * near).sum() / weights.sum().clamp(min=1e-9)),
        track=track,
        across=(float(track[:, 0].mean()) - radius) / (width - 2 * radius),
        bounces=[frame for frame in lowest if EDGE <= frame < frames - EDGE],
        tones=_peaks(loudness.sum(0), least=0.01),
        pan=float(torch.atan2(right, left)) / (torch.pi / 2),
    )


def _peaks(values: Tensor, least: float) -> list[int]:
    """Return where `values` is at least `least`, and higher than at its neighbours."""
    highest = F.max_pool1d(values[None], 2 * NEIGHBOURS + 1, stride=1, padding=NEIGHBOURS)[0]
    return ((values == highest) & (values >= least)).nonzero()[:, 0].tolist()
