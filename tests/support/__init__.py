"""What the tests share: independent references, stand-ins, and ways to watch real workers."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs the published files in ../shared/{name}")
    return path


def comfyui_path():
    for path in (os.environ.get("COMFYUI_PATH"), ROOT.parent.parent, ROOT / ".cache" / "ComfyUI"):
        if path and (Path(path) / "comfyui_version.py").is_file():
            return Path(path)
    pytest.skip("needs a ComfyUI: set COMFYUI_PATH, or run python bootstrap.py test")


def oldest_kitchen():
    """The folder to put first on PYTHONPATH for the oldest comfy-kitchen that we accept."""
    if not (path := ROOT / ".cache" / "oldest-kitchen").is_dir():
        pytest.skip("needs the oldest comfy-kitchen: run python bootstrap.py test")
    return path


def difference(ours, theirs):
    """The largest absolute difference, over a tensor or a pair of them."""
    if isinstance(ours, tuple):
        return max(difference(*pair) for pair in zip(ours, theirs, strict=True))
    assert ours.shape == theirs.shape
    gap = (ours.float() - theirs.float()).abs().max()
    assert not gap.isnan()
    return float(gap)
