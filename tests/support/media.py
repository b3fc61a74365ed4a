"""Reading a saved clip back, and writing files as cameras and editors do."""

from fractions import Fraction

import av
import numpy as np
import torch


def read_mp4(path):
    """Frames [T, H, W, 3] in 0..1, sound [channels, N], and what the streams declare."""
    with av.open(str(path)) as file:
        video, audio = file.streams.video[0], file.streams.audio[0]
        facts = {
            "codecs": (video.codec_context.name, audio.codec_context.name),
            "fps": video.average_rate,
            "rate": audio.codec_context.sample_rate,
            "layout": audio.codec_context.layout.name,
            "seconds": tuple(float(stream.duration * stream.time_base) for stream in (video, audio)),
        }
        frames, sound = [], []
        for frame in file.decode(video, audio):
            is_picture = isinstance(frame, av.VideoFrame)
            (frames if is_picture else sound).append(  # without another matrix to go to, PyAV 16 ignores the frame's
                frame.to_ndarray(format="rgb24", dst_colorspace="ITU601") if is_picture else frame.to_ndarray()
            )
    return torch.from_numpy(np.stack(frames)) / 255, torch.from_numpy(np.concatenate(sound, axis=1)), facts


def tone(rate, seconds=1.0, hertz=440):
    return (
        0.5 * torch.sin(2 * torch.pi * hertz * torch.arange(round(rate * seconds), dtype=torch.float64) / rate).float()
    )


def write_yuv(path, yuv, matrix, full):
    """Two seconds of one colour, losslessly. `matrix` is FFmpeg's code."""
    with av.open(str(path), "w") as file:
        video = file.add_stream("ffv1", rate=24)
        codec = video.codec_context
        codec.height, codec.width, codec.pix_fmt = 64, 96, "yuv444p"
        codec.colorspace, codec.color_range = matrix, 1 + full
        for _ in range(48):
            planes = np.tile(np.uint8(yuv)[:, None, None], (1, 64, 96))
            file.mux(video.encode(av.VideoFrame.from_ndarray(planes, format="yuv444p")))
        file.mux(video.encode(None))
    return path


def write_media(path, frames=(), times=None, fps=24, sound=None, rate=48_000, delay=0.0, rotation=0):
    """Losslessly. `frames` are uint8 [H, W, 3], at `times` in seconds or else evenly; `sound` is [channels, N]."""
    with av.open(str(path), "w") as file:
        if len(frames):
            video = file.add_stream("png", rate=Fraction(fps).limit_denominator(1001))
            codec = video.codec_context
            codec.height, codec.width, codec.pix_fmt = *frames[0].shape[:2], "rgb24"
            video.time_base = codec.time_base = Fraction(1, 120_000)
            if rotation:  # PyAV 16 cannot write one
                video.set_display_rotation(rotation)
        if sound is not None:
            audio = file.add_stream("pcm_f32le", rate=rate, layout=f"{len(sound)}c")
            piece = av.AudioFrame.from_ndarray(sound.T.reshape(1, -1).numpy(), format="flt", layout=f"{len(sound)}c")
            piece.sample_rate, piece.time_base, piece.pts = rate, Fraction(1, rate), round(delay * rate)
            file.mux(audio.encode(piece) + audio.encode(None))
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.asarray(pixels), format="rgb24")
            frame.time_base, frame.pts = Fraction(1, 120_000), round((times[index] if times else index / fps) * 120_000)
            file.mux(video.encode(frame))
        file.mux(video.encode(None) if len(frames) else [])
    return path
