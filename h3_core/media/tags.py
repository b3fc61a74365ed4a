"""The tag in which a saved file holds its recipe."""

import json
from pathlib import Path
from typing import Any

from PIL import Image

from ..errors import H3Error
from .containers import opened
from .output import Output

RECIPE_TAG = "comment"  # the one tag that every container has
RECIPE_KEY = "h3_pool_recipe"  # it marks a recipe, and its value is the version of the recipe's format
SAVED_AS = "saved_as"  # the key under which a file's recipe also has the file's quality and bit depth

Recipe = dict[str, Any]


def tag_text(recipe: Recipe, output: Output) -> str:
    """Return what a file's tag is to hold. It is ASCII, which every container can store."""
    return json.dumps(recipe | {SAVED_AS: output.settings})


def read_tag(file: Path) -> Recipe | None:
    """Return the recipe in a video, WAV or PNG file. Return None if it has none, or is no such file."""
    try:
        if file.suffix.lower() == ".png":
            with Image.open(file) as image:
                tags = dict(image.info)
        else:
            with opened(file) as container:
                tags = dict(container.metadata)
        # Matroska's tags come back in capitals.
        recipe = json.loads(tags.get(RECIPE_TAG) or tags.get(RECIPE_TAG.upper()) or "null")
    except (H3Error, OSError, ValueError):
        return None
    return recipe if isinstance(recipe, dict) and RECIPE_KEY in recipe else None
