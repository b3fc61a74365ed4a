"""Making what a recipe describes, after any earlier clips that it starts from and that are gone."""

import argparse
import logging
from pathlib import Path
from typing import Any

from ...engine.fingerprints import data_fingerprint
from ...engine.job import Job
from ...engine.prompt_list import take_prompt
from ...engine.recipe import MODEL_PATHS, identity
from ...engine.saved_recipe import differences
from ...engine.settings import JSON_SETTINGS, SettingsReader, as_list, check_keys
from ...errors import H3Error
from ...film.join import join_clips
from ...film.making import make_film
from ...film.plan import FilmPlan
from ...film.script import shot_from_json
from ...inputs.clips import LATENTS_SUFFIX
from ...inputs.soundtrack import OF_SOURCE
from ...media.formats import LOSSLESS
from ...media.output import Output, checked_output
from ...media.tags import SAVED_AS, Recipe, read_tag
from ...pipeline import H3
from .. import flags
from ..film import advising_to_resume
from ..options import load_options
from ..rescue import keep_steps, rescuing, resume_file_for
from .sources import LOSSLESS_SUFFIX, Source, sources_to_make, with_files

log = logging.getLogger("h3_pool")

# The arguments of `H3.load` that a recipe may give. A file from someone else must not choose devices or addresses.
MODEL_KEYS = (*MODEL_PATHS, "variant", "qkv_layout", "head_layout", "attention", "dtype")

Made = tuple[dict[str, Any], Path]  # a report, and the file


def saved_as(recipe: Recipe) -> dict[str, Any]:
    """Return the quality and bit depth of the file that a recipe came from."""
    return check_keys("The recipe's output", recipe.get(SAVED_AS, {}), flags.OUTPUT)


class Remaker:
    """Follows recipes. Relative paths in them start from `folder`, and the command's flags override their models."""

    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self._arguments = arguments
        self._folder = folder
        self._reader = SettingsReader(folder)
        self._loaded: tuple[dict[str, Any], H3] | None = None  # the model stays for as long as recipes name it

    def close(self) -> None:
        if self._loaded is not None:
            self._loaded[1].close()
            self._loaded = None

    def remake(self, recipe: Recipe, output: Output) -> Made:
        if self._arguments.resume is not None and recipe["kind"] in ("film", "join"):
            raise H3Error("--resume is for one clip. A film resumes by itself, from the shots beside its output.")
        files: dict[Source, Path] = {}
        sources = sources_to_make(recipe)
        for number, (source, origin) in enumerate(sources.items(), 1):
            log.info("Making earlier clip %d of %d, in place of %s.", number, len(sources), source)
            _warn_of_decoded_sound(source, origin, [recipe, *sources.values()])
            files[source] = self._source(source, with_files(origin, files), output.path.with_suffix(".sources"))
        recipe = with_files(recipe, files)
        if recipe["kind"] == "film":
            return self._film(recipe, output)
        if recipe["kind"] == "join":
            return self._join(recipe, output)

        h3, job = self._job(recipe, output)
        resume = resume_file_for(output, self._arguments.resume)
        # The advice after a failure names the model, also where only the recipe gave it.
        arguments = argparse.Namespace(**vars(self._arguments) | {"model": self._options(recipe)["model"]})
        with rescuing(arguments, output, resume):
            clip = h3.finish(*h3.run(job, resume=resume), output, job.inputs.soundtrack)
        resume.remove()
        return clip.report, output.first_file(clip.shape.frames)

    def _source(self, source: Source, recipe: Recipe, folder: Path) -> Path:
        """Return a file that stands for an earlier clip. Its name says what made it, so it is never made twice."""
        model = {name: value for name, value in self._options(recipe).items() if name in MODEL_KEYS}
        path = folder / f"{data_fingerprint([identity(recipe), saved_as(recipe), model])}{source.suffix}"
        if path.exists():
            log.info("It is already made, in %s.", path)
            return path
        as_latents = source.suffix == LATENTS_SUFFIX
        if as_latents or source.path is None:
            output = checked_output(path.with_suffix(LOSSLESS_SUFFIX), LOSSLESS)
        else:
            output = checked_output(path, **saved_as(recipe))
        if recipe["kind"] in ("film", "join"):
            return (self._film if recipe["kind"] == "film" else self._join)(recipe, output)[1]

        h3, job = self._job(recipe, output)
        resume = resume_file_for(output, None)
        try:
            latents, report = h3.run(job, resume=resume)
            if as_latents:
                latents.save(path)
            else:
                h3.finish(latents, report, output, job.inputs.soundtrack)
        except H3Error as error:
            kept = f" {keep_steps(error.progress, output)}" if error.progress else ""
            raise H3Error(f"Cannot make {source} again. {error}{kept}") from None
        resume.remove()
        return path

    def _job(self, recipe: Recipe, output: Output) -> tuple[H3, Job]:
        h3 = self._model(recipe)
        settings = check_keys("The recipe", recipe["settings"], ("prompt", *JSON_SETTINGS))
        prompt = take_prompt(settings)
        job = h3.check(prompt, still=recipe["kind"] == "image", output=output.path, **self._reader.read(settings))
        _warn_of_differences(recipe, job.recipe)
        return h3, job

    def _film(self, recipe: Recipe, output: Output) -> Made:
        h3 = self._model(recipe)
        settings = check_keys("The recipe", recipe["settings"], ("shots", "overlap", *JSON_SETTINGS))
        shots = [shot_from_json(shot, self._folder) for shot in as_list(settings.pop("shots", None))]
        plan = FilmPlan(h3, shots, settings.pop("overlap", None), self._reader.read(settings), output)
        _warn_of_differences(recipe, plan.recipe)
        with advising_to_resume():
            film = make_film(h3, plan, output)
        return film.report, output.first_file(film.shape.frames)

    def _join(self, recipe: Recipe, output: Output) -> Made:
        settings = check_keys("The recipe", recipe["settings"], ("clips", "overlap"))
        clips = [self._reader.media("clip to join", clip) for clip in as_list(settings.pop("clips", None))]
        path = join_clips(clips, output, **settings)
        written = read_tag(path)
        assert written is not None
        _warn_of_differences(recipe, written)
        return {"recipe": written}, path

    def _options(self, recipe: Recipe) -> dict[str, Any]:
        options = check_keys("The recipe's model", recipe["model"], MODEL_KEYS) | load_options(self._arguments)
        return options | {"model": self._arguments.model or options.get("model")}

    def _model(self, recipe: Recipe) -> H3:
        options = self._options(recipe)
        if self._loaded is None or self._loaded[0] != options:
            self.close()
            self._loaded = options, H3.load(**options)
        return self._loaded[1]


def _warn_of_differences(old: Recipe, new: Recipe) -> None:
    for difference in differences(old, new):
        log.warning("The result may differ from the original: %s.", difference)


def _warn_of_decoded_sound(source: Source, origin: Recipe, recipes: list[Recipe]) -> None:
    """A `Clip` carries its soundtrack's own samples, and the latents that stand for it do not."""
    is_kept = any(recipe["settings"].get("soundtrack") == OF_SOURCE for recipe in recipes)
    if source.path is None and "soundtrack" in origin["settings"] and is_kept:
        log.warning("The result may differ from the original: a kept soundtrack may be decoded from its latents.")
