"""H3 Pool as ComfyUI's MODEL, CLIP and VAE. They rely on ComfyUI's internals, so they are imported only when needed.

The MODEL is ComfyUI's stock H3 with only the transformer replaced. So each ComfyUI version goes on stepping the audio
and blending masks in its own way.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ...h3_core.errors import H3Error


@contextmanager
def relying_on_internals(remedy: str) -> Iterator[None]:
    """Import and build a stand-in inside this, so that a change in ComfyUI breaks only that node, and says so."""
    try:
        yield
    except H3Error:
        raise
    except Exception as error:
        raise H3Error(
            f"This version of ComfyUI runs H3 in a way that this node does not know ({error!r}). Update H3 Pool, or "
            f"{remedy}."
        ) from error
