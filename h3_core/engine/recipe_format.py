"""The keys of a recipe, and the test that a value is one. docs/output.md describes the format."""

from typing import TypeGuard

from ..media.tags import RECIPE_KEY, SAVED_AS, Recipe

RECIPE_FORMAT = 1
IN_MEMORY = "in_memory"  # the key that stands for an input that was given as data, not as a file
IS_CLIP = "is_clip"  # beside that key, if the data was a `Clip` and not only its latents
MADE_FROM = "made_from"  # the key of the recipes of the inputs that H3 Pool made, by those inputs' digests
DECODED_WITH = "decoded_with"  # the key of what `h3-pool decode` put in the place of the recipe's own
KINDS = ("clip", "image", "film", "join", "resize", "excerpt")
SECTIONS = ("settings", "model", "sampling", "weights", "files")


def is_whole(recipe: object) -> TypeGuard[Recipe]:
    """Return whether a value is a recipe of this format, with all its sections."""
    if not isinstance(recipe, dict) or recipe.get(RECIPE_KEY) != RECIPE_FORMAT or recipe.get("kind") not in KINDS:
        return False
    optional = [recipe.get(section, {}) for section in (MADE_FROM, SAVED_AS, DECODED_WITH)]
    return all(isinstance(section, dict) for section in (*map(recipe.get, SECTIONS), *optional))
