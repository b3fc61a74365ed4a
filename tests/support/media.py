"""Reading a saved clip back."""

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
            "rate": audio.rate,
            "layout": audio.layout.name,
            "seconds": tuple(float(stream.duration * stream.time_base) for stream in (video, audio)),
        }
        frames, sound = [], []
        for frame in file.decode(video, audio):
            is_picture = isinstance(frame, av.VideoFrame)
            (frames if is_picture else sound).append(
                frame.to_ndarray(format="rgb24") if is_picture else frame.to_ndarray()
            )
    return torch.from_numpy(np.stack(frames)) / 255, torch.from_numpy(np.concatenate(sound, axis=1)), facts
