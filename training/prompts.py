"""Made-up prompts, and the text encoder's states for them.

The demo's text encoder has a token for each byte and for each colour word. Its layers are random and weak, so a state
is the token's embedding and a little noise. Only the embeddings are trained.
"""

import torch
from torch import Tensor, nn

from h3_core.checkpoint.demo import COLOURS

WIDTH = 64
BYTES = 256
LAYER_NOISE = 0.2  # more than the encoder's layers add
VIDEO_TAG, TEXT_TAG, AUDIO_TAG = 0, 1, 2
PICTURE_TOKENS = 66  # that the encoder is shown for a keyframe


class Prompts(nn.Module):
    """The embeddings: one for each colour word, and one that all other tokens share."""

    def __init__(self) -> None:
        super().__init__()
        self.colours = nn.Parameter(torch.randn(len(COLOURS), WIDTH))
        self.other = nn.Parameter(torch.randn(WIDTH))

    def forward(self, named: list[str | None], with_picture: bool) -> tuple[Tensor, Tensor]:
        """Return states [batch, tokens, 64] for prompts that name those colours or none, and the tokens' tags."""
        longest = 400 if torch.rand(()) < 0.04 else 60
        length = 1 + int(torch.rand(()) ** 1.5 * longest)
        states = self.other.repeat(len(named), length, 1)
        for row, colour in enumerate(named):
            if colour is not None:
                states[row, int(torch.randint(length, ()))] = self.colours[list(COLOURS).index(colour)]
        tags = torch.full((length,), TEXT_TAG)
        if with_picture:  # the label, and then vision tokens, whose states are all but zero
            label, picture = self.other.expand(len(named), 13, -1), torch.zeros(len(named), PICTURE_TOKENS, WIDTH)
            states = torch.cat((label, picture, states), dim=1)
            tags = torch.cat((torch.full((13,), TEXT_TAG), torch.full((PICTURE_TOKENS,), VIDEO_TAG), tags))
        return states + LAYER_NOISE * torch.rand(()) * torch.randn_like(states), tags
