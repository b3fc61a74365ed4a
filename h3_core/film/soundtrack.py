"""A soundtrack that runs under a whole film, and is read one shot at a time."""

import torch
import torch.nn.functional as F

from ..errors import H3Error
from ..geometry import FPS
from ..inputs.clips import read_sound
from ..inputs.soundtrack import OF_SOURCE, SLACK_SECONDS, is_of_source, open_soundtrack
from ..media import audio
from ..media.audio import Sound
from ..media.footage import is_file
from ..media.writer import sample_at

LONGEST_SECONDS = 1e9


class FilmSoundtrack:
    """A sound file or waveform, cut into the stretches that lie under a film's frames."""

    def __init__(self, given: object) -> None:
        if is_of_source(given):
            raise H3Error(
                f'The film\'s soundtrack is "{OF_SOURCE}", but only a shot has a source. Give it to the Shot.'
            )
        reference = open_soundtrack(given)
        self.path = reference.source if is_file(reference.source) else None
        # Of a file, only enough is read here to learn its rate. A waveform is in memory anyway.
        self._start = read_sound(reference, 1 / FPS if self.path else LONGEST_SECONDS)
        self.rate = self._start.rate

    def under(self, first: int, end: int) -> Sound:
        """Return the samples under the frames from `first` up to `end`. Past the sound's end they are silent."""
        samples = sample_at(end, self.rate) - sample_at(first, self.rate)
        waveform = self._read(sample_at(first, self.rate), samples)
        return Sound(F.pad(waveform, (0, samples - waveform.shape[1])), self.rate)

    def notices(self, frames: int) -> list[str]:
        """Say so if the sound is longer or shorter than a film of that many frames."""
        end, slack = sample_at(frames, self.rate), round(SLACK_SECONDS * self.rate)
        seconds = f"{frames / FPS:.2f} s"
        if self._read(end + slack, 1).numel():
            return [f"The soundtrack is longer than the film, so only its first {seconds} are used."]
        if not self._read(end - slack, 1).numel():
            return [f"The soundtrack is shorter than the film's {seconds}, so silence follows it."]
        return []

    def _read(self, first_sample: int, samples: int) -> torch.Tensor:
        if self.path is None:
            return self._start.waveform[:, first_sample : first_sample + samples]
        sound = audio.original_of_file(self.path, (samples + 1) / self.rate, skip=first_sample)
        return torch.empty(2, 0) if sound is None else sound.waveform[:, :samples]
