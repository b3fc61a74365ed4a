"""The formats that a clip can be saved in, by suffix. The names of codecs, options and pixel formats are FFmpeg's."""

from collections.abc import Mapping
from dataclasses import dataclass, field

LOSSLESS = "lossless"
QUALITIES = ("low", "medium", "high", "best", LOSSLESS)
DEFAULT_QUALITY = "high"


@dataclass(frozen=True)
class VideoCodec:
    """A video encoder with its settings for one quality and bit depth."""

    name: str
    pixel_format: str
    options: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class AudioCodec:
    """An audio encoder. A lossless one has no bit rate."""

    name: str
    bit_rate: int = 0


@dataclass(frozen=True)
class Format:
    """A container and what goes into it."""

    title: str
    muxer: str
    video: Mapping[str, Mapping[int, VideoCodec]]  # by quality, then by bit depth, of which the first is the default
    audio: AudioCodec
    muxer_options: Mapping[str, str] = field(default_factory=dict)


def _h264(crf: int) -> dict[int, VideoCodec]:
    # With AVX-512, x264's rate control reads stale memory on small frames, so the same clip would give different
    # files. `cpu-independent` avoids that code.
    options = {"crf": str(crf), "x264-params": "cpu-independent=1"}
    return {8: VideoCodec("libx264", "yuv420p", options), 10: VideoCodec("libx264", "yuv420p10le", options)}


def _webm(crf: int) -> dict[int, VideoCodec]:
    """VP9, or AV1 for 10 bits, which the VP9 encoder in PyAV's wheels was built without."""
    vp9 = {"crf": str(crf), "b": "0", "cpu-used": "2", "row-mt": "1"}  # a bit rate of 0 leaves the size to the CRF
    av1 = {"crf": str(crf), "preset": "6"}
    return {8: VideoCodec("libvpx-vp9", "yuv420p", vp9), 10: VideoCodec("libsvtav1", "yuv420p10le", av1)}


def _prores(profile: str, pixel_format: str = "yuv422p10le") -> dict[int, VideoCodec]:
    return {10: VideoCodec("prores_ks", pixel_format, {"profile": profile})}


_H264 = {"low": _h264(28), "medium": _h264(22), "high": _h264(17), "best": _h264(12)}
_WEBM = {"low": _webm(40), "medium": _webm(32), "high": _webm(24), "best": _webm(15)}
_PRORES = {
    "low": _prores("proxy"),
    "medium": _prores("lt"),
    "high": _prores("hq"),
    "best": _prores("4444", "yuv444p10le"),
}
_FFV1 = {8: VideoCodec("ffv1", "bgr0", {"level": "3"}), 10: VideoCodec("ffv1", "gbrp10le", {"level": "3"})}
_PNG = {8: VideoCodec("png", "rgb24"), 16: VideoCodec("png", "rgb48be")}

PCM_CODECS = {24: AudioCodec("pcm_s24le"), 16: AudioCodec("pcm_s16le"), 32: AudioCodec("pcm_f32le")}  # by bits

# The index goes first, so that a browser can play the file as it arrives. MOV's ordinary tags end at 64 kB, which a
# recipe may exceed, and its "metadata tags" do not.
_QUICKTIME = {"movflags": "+faststart+use_metadata_tags"}

WAV = Format("WAV", "wav", {}, PCM_CODECS[24], {"rf64": "auto"})
PNG = Format("PNG", "", {LOSSLESS: _PNG}, WAV.audio)  # the sound goes into a WAV file beside the frames
FORMATS = {
    ".mp4": Format("MP4", "mp4", _H264, AudioCodec("aac", 192_000), _QUICKTIME),
    ".mov": Format("ProRes", "mov", _PRORES, PCM_CODECS[24], _QUICKTIME),
    ".mkv": Format("MKV", "matroska", _H264 | {LOSSLESS: _FFV1}, AudioCodec("flac")),
    ".webm": Format("WebM", "webm", _WEBM, AudioCodec("libopus", 160_000)),
    ".wav": WAV,
    ".png": PNG,
}
