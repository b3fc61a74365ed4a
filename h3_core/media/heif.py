"""HEIC and other HEIF photos, which Pillow does not read by itself."""

from pathlib import Path

from PIL import Image

from ..errors import H3Error
from .containers import opened
from .display import Display, tone_mapped

# What follows the first 4 bytes of such a file: the name of its first box, and its brand.
SIGNATURES = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1", b"ftyphevc", b"ftypavif")


def is_heif(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(12)[4:] in SIGNATURES


def read_heif(path: Path) -> Image.Image:
    """Read a photo, turned and mirrored as the file says, with pillow-heif if that is installed and else with PyAV."""
    try:
        import pillow_heif
    except ImportError:
        return _read_with_pyav(path)
    try:
        photo = pillow_heif.open_heif(path)
        picture = photo.to_pillow()
    except (RuntimeError, EOFError) as error:
        raise H3Error(f"Cannot read the picture {path}: {error}. Save it as a JPEG or PNG.") from None
    colours = photo.info.get("nclx_profile")
    return tone_mapped(picture, colours["transfer_characteristics"], colours["color_primaries"]) if colours else picture


def _read_with_pyav(path: Path) -> Image.Image:
    import av.stream

    with opened(path) as container:
        # FFmpeg makes a stream of each tile, thumbnail and depth map, and marks the photo itself as the default.
        photos = [stream for stream in container.streams.video if av.stream.Disposition.default in stream.disposition]
        frame = next(container.decode(photos[0]), None) if photos else None
        if frame is None:
            raise H3Error(
                f"{path} is a HEIC photo made of tiles, which PyAV cannot join. Run `pip install pillow-heif` in this "
                "Python, or save the photo as a JPEG."
            )
        return Display(photos[0], {}).picture(frame)
