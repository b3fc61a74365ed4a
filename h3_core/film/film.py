"""A finished film, and how its shots are decoded and joined, one at a time."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..clip import LazyFrames
from ..engine.deliver import LaterDecoder
from ..engine.stages import Stages
from ..errors import PathLike
from ..geometry import CHUNK_FRAMES, CHUNK_LATENTS, SAMPLE_RATE, ClipShape, Latents
from ..inputs.clips import at_model_rate
from ..media.audio import Sound
from ..media.output import Output, checked_output
from ..media.writer import ClipWriter, sample_at
from .seams import joined_sound
from .shots import Span
from .soundtrack import FilmSoundtrack
from .takes import Take

OnFrames = Callable[[Tensor, int], object]  # gets a batch of frames, and the number that the film has so far


class Film:
    """Shots joined into one video with sound. Only their latents are kept, and decoded when they are needed."""

    def __init__(
        self,
        shape: ClipShape,
        spans: Sequence[Span],
        takes: Sequence[Take],
        soundtrack: FilmSoundtrack | None,
        decoder: LaterDecoder,
        report: dict[str, Any],
    ) -> None:
        self.shape = shape  # the width, the height and the number of frames
        self.report = report
        self.path: Path | None = None  # the file that was last written
        self._spans = spans
        self._takes = takes
        self._soundtrack = soundtrack
        self._decoder = decoder
        self._video: Tensor | None = None
        self._audio: Tensor | None = None

    @property
    def shots(self) -> list[Latents]:
        """Each shot's latents, with its overlap. The last can be continued."""
        return [take.latents for take in self._takes]

    @property
    def video(self) -> Tensor:
        """All the frames, [T, H, W, 3] in 0..1. If they went straight to a file, they decode again."""
        return self.decode_frames()

    @property
    def audio(self) -> Tensor:
        """The sound, [2, N] in -1..1 at 32 kHz. It ends with the last frame."""
        return self.decode_sound()

    def decode_sound(self) -> Tensor:
        """Decode all the sound into memory, unless it is there."""
        if self._audio is None and self._soundtrack is not None:
            frames = self.shape.frames
            self._audio = at_model_rate(self._soundtrack.under(0, frames), sample_at(frames, SAMPLE_RATE))
        if self._audio is None:
            with self._decoder.stages() as stages:
                self._audio = torch.cat(list(self._sound_pieces(stages)), dim=1)
        return self._audio

    def decode_frames(self, on_frames: Callable[[int, int], object] = lambda done, total: None) -> Tensor:
        """Decode all the frames into memory, unless they are there. `on_frames` gets the progress in frames."""
        if self._video is None:
            self._video = LazyFrames(self.shape, self._stream).gather(on_frames)
        return self._video

    def save(self, path: PathLike, quality: str | None = None, bit_depth: int | None = None) -> Path:
        """Write the format that the suffix names, as `Clip.save` does."""
        return self.write(checked_output(path, quality, bit_depth))

    def write(self, output: Output, on_frames: Callable[[int, int], object] = lambda done, total: None) -> Path:
        """Save to an output that has been checked. `on_frames` gets the progress of any decoding, in frames."""
        if self._video is None:
            self._write_as_decoded(output, on_frames)
        else:
            self._write_from_memory(output, self._video)
        self.path = output.first_file(self.shape.frames)
        return self.path

    def _write_from_memory(self, output: Output, video: Tensor) -> None:
        sound = self._soundtrack.under(0, len(video)) if self._soundtrack else Sound(self.audio, SAMPLE_RATE)
        with ClipWriter(output, self.shape, sound.rate, self.report["recipe"]) as writer:
            writer.add_sound(sound.waveform)
            if writer.takes_frames:
                writer.add_frames(video)

    def _write_as_decoded(self, output: Output, on_frames: Callable[[int, int], object]) -> None:
        rate = self._soundtrack.rate if self._soundtrack else SAMPLE_RATE
        with self._decoder.stages() as stages, ClipWriter(output, self.shape, rate, self.report["recipe"]) as writer:

            def add(frames: Tensor, done: int) -> None:
                writer.add_frames(frames)
                on_frames(done, self.shape.frames)

            for span, take, sound in zip(self._spans, self._takes, self._sound_pieces(stages), strict=True):
                writer.add_sound(sound)
                if writer.takes_frames:
                    _stream_shot(stages, span, take, add)

    def _stream(self, on_frames: OnFrames) -> None:
        with self._decoder.stages() as stages:
            for span, take in zip(self._spans, self._takes, strict=True):
                _stream_shot(stages, span, take, on_frames)

    def _sound_pieces(self, stages: Stages) -> Iterator[Tensor]:
        """Return the film's sound in one piece for each shot. Each is read or decoded only when it is asked for."""
        if (soundtrack := self._soundtrack) is not None:
            return (soundtrack.under(span.first_shown, span.end).waveform for span in self._spans)
        return joined_sound(self._spans, (_sound_of(stages, take) for take in self._takes))


def _sound_of(stages: Stages, take: Take) -> Tensor:
    latents = take.latents
    return latents.soundtrack[0] if latents.soundtrack else stages.decode_audio(latents.audio)


def _stream_shot(stages: Stages, span: Span, take: Take, on_frames: OnFrames) -> None:
    """Decode the frames of a shot that follow its overlap.

    The VAE's chunks that lie wholly in the overlap are not decoded. They affect only the first 5 frames of the next
    chunk, which are the last of the overlap.
    """
    skipped_chunks, repeated = divmod(span.overlap, CHUNK_FRAMES)

    def pass_on(frames: Tensor, done: int) -> None:
        shown = done - repeated
        if shown > 0:
            on_frames(frames[-shown:], span.first_shown + shown)

    stages.stream_video(take.latents.video[:, :, skipped_chunks * CHUNK_LATENTS :], pass_on)
