"""Making what a recipe describes, after any earlier clips that it starts from and that are gone."""

import argparse
import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...engine.fingerprints import DIGITS, data_fingerprint
from ...engine.job import Job
from ...engine.prompt_list import take_prompt
from ...engine.recipe import MODEL_PATHS, identity, join_recipe
from ...engine.recorder import StandIn
from ...engine.saved_recipe import differences
from ...engine.settings import JSON_SETTINGS, SettingsReader, as_list, check_keys
from ...errors import H3Error, whole_number
from ...film.join import join_clips
from ...film.making import make_film
from ...film.plan import FilmPlan
from ...film.script import SHOT_KEYS, shot_from_json
from ...film.shots import checked_overlap
from ...film.soundtrack import FilmSoundtrack
from ...geometry import ClipShape
from ...inputs.clips import LATENTS_SUFFIX
from ...inputs.soundtrack import Soundtrack, fit_soundtrack, open_soundtrack
from ...latents import Latents
from ...media.output import Output, checked_output
from ...media.tags import SAVED_AS, Recipe
from ...pipeline import H3
from .. import flags
from ..film import advising_to_resume
from ..options import load_options
from ..overwriting import refuse_replacing_input
from ..rescue import keep_steps, rescuing, resume_file_for
from .sources import Source, Sources

log = logging.getLogger("h3_pool")

# The arguments of `H3.load` that a recipe may give. A file from someone else must not choose devices or addresses.
MODEL_KEYS = (*MODEL_PATHS, "variant", "qkv_layout", "head_layout", "attention", "dtype")
ONE_CLIP = ("clip", "image")
SEVERAL_CLIPS = ("film", "join")
SETTING_KEYS = dict.fromkeys(ONE_CLIP, ("prompt", *JSON_SETTINGS)) | {
    "film": ("shots", "overlap", *JSON_SETTINGS),
    "join": ("clips", "overlap"),
    "resize": ("source", "width", "height"),
    "excerpt": ("soundtrack", "first", "end"),
}

Settings = dict[str, Any]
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
        if self._arguments.resume is not None and recipe["kind"] not in ONE_CLIP:
            raise H3Error("--resume is for one clip. A film resumes by itself, from the shots beside its output.")
        if recipe["kind"] == "excerpt":
            raise H3Error("This recipe describes only a stretch of a soundtrack. Give the film, or one of its shots.")
        sources = Sources(recipe, self._folder)
        refuse_replacing_input(self._arguments, *recipe["files"], *sources.at_hand.values())
        for each in (recipe, *sources.to_make.values()):  # so that a slip in an edited recipe costs no sampling
            _check_settings(each)
        folder = output.path.with_suffix(".sources")
        for number, (source, origin) in enumerate(sources.to_make.items(), 1):
            log.info("Making earlier clip %d of %d, in the place of %s.", number, len(sources.to_make), source)
            sources.at_hand[source] = self._source(source, origin, sources.filled_in(origin), folder)
        settings = sources.filled_in(recipe)
        if recipe["kind"] in SEVERAL_CLIPS:
            return self._several_clips(recipe, settings, output)[1](output)
        if recipe["kind"] == "resize":
            h3, latents, soundtrack = self._resized(recipe, settings)
            clip = h3.finish(latents, {"recipe": latents.recipe}, output, soundtrack)
            return clip.report, output.first_file(clip.shape.frames)

        h3, job = self._job(recipe, settings, output)
        resume = resume_file_for(output, self._arguments.resume)
        # The advice after a failure names the model, also where only the recipe gave it.
        arguments = argparse.Namespace(**vars(self._arguments) | {"model": self._options(recipe)["model"]})
        with rescuing(arguments, output, resume):
            clip = h3.finish(*h3.run(job, resume=resume), output, job.inputs.soundtrack)
        resume.remove()
        return clip.report, output.first_file(clip.shape.frames)

    def _source(self, source: Source, origin: Recipe, settings: Settings, folder: Path) -> object:
        """Make what an earlier clip was given as: a file, latents, a `Clip`, or a shot's stretch of a soundtrack."""
        if origin["kind"] == "excerpt":
            first, end = (whole_number(name, settings.get(name), 0, sys.maxsize) for name in ("first", "end"))
            return FilmSoundtrack(self._reader.media("soundtrack", settings.get("soundtrack"))).under(first, end)
        suffix = Path(source.path or "").suffix.lower()
        is_media = suffix not in ("", LATENTS_SUFFIX)
        output = checked_output(folder / f"clip{suffix if is_media else '.mp4'}", **saved_as(origin))
        if origin["kind"] in SEVERAL_CLIPS:
            todays_recipe, make = self._several_clips(origin, settings, output)
            output = _named_after(todays_recipe, output)
            if not output.path.exists():
                make(output)
            return StandIn(output.path, source.path or str(output.path))

        if origin["kind"] == "resize":
            h3, latents, soundtrack = self._resized(origin, settings)
            latents_file = latents.save(folder / f"{data_fingerprint(latents)}{LATENTS_SUFFIX}")
        else:
            h3, job = self._job(origin, settings, output)
            latents_file = folder / f"{job.identity[:DIGITS]}{LATENTS_SUFFIX}"
            latents, soundtrack = _sample_once(h3, job, latents_file, source), job.inputs.soundtrack
        report = {"recipe": latents.recipe}
        if source.path is None and not source.is_clip:
            return latents
        if source.path is None:
            return h3.finish(latents, report, soundtrack=soundtrack, lazy=True)
        output = _named_after(latents.recipe or origin, output)
        if is_media and not output.path.exists():
            h3.finish(latents, report, output, soundtrack)
        return StandIn(output.path if is_media else latents_file, source.path)

    def _job(self, recipe: Recipe, settings: Settings, output: Output) -> tuple[H3, Job]:
        h3 = self._model(recipe)
        prompt = take_prompt(settings)
        job = h3.check(prompt, still=recipe["kind"] == "image", output=output.path, **self._reader.read(settings))
        _warn_of_differences(recipe, job.recipe)
        return h3, job

    def _resized(self, recipe: Recipe, settings: Settings) -> tuple[H3, Latents, Soundtrack | None]:
        """Resize latents that have been made again. Returns them with their model, and any sound that they keep."""
        source = settings.get("source")
        if not isinstance(source, Latents):
            raise H3Error("The recipe has lost that of the clip which was resized. Give the original file.")
        h3 = self._model(recipe)
        latents = h3.resize(source, settings.get("width", 0), settings.get("height", 0))
        _warn_of_differences(recipe, latents.recipe or recipe)
        sound = latents.soundtrack
        return h3, latents, fit_soundtrack(open_soundtrack(sound), ClipShape.of(latents), []) if sound else None

    def _several_clips(
        self, recipe: Recipe, settings: Settings, output: Output
    ) -> tuple[Recipe, Callable[[Output], Made]]:
        """Check a film or a join. Returns the recipe that it has today, and a function that makes it."""
        overlap = settings.pop("overlap")
        if recipe["kind"] == "join":
            clips = [self._reader.media("clip to join", clip) for clip in as_list(settings.get("clips"))]
            joined = join_recipe(clips, overlap)
            _warn_of_differences(recipe, joined)
            return joined, lambda target: ({"recipe": joined}, join_clips(clips, target, overlap))

        h3 = self._model(recipe)
        shots = [shot_from_json(shot, self._folder) for shot in as_list(settings.pop("shots", None))]
        plan = FilmPlan(h3, shots, overlap, self._reader.read(settings), output)
        _warn_of_differences(recipe, plan.recipe)

        def make(target: Output) -> Made:
            with advising_to_resume():
                film = make_film(h3, plan, target)
            return film.report, target.first_file(film.shape.frames)

        return plan.recipe, make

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


def _check_settings(recipe: Recipe) -> None:
    settings = check_keys("The recipe", recipe["settings"], SETTING_KEYS[recipe["kind"]])
    if recipe["kind"] in SEVERAL_CLIPS:
        checked_overlap(settings.get("overlap"))
    for shot in as_list(settings.get("shots")):
        check_keys("A shot", shot, SHOT_KEYS)


def _named_after(recipe: Recipe, output: Output) -> Output:
    """Name a source's file after all that decides it today, so that it is made once, and never taken for another."""
    return replace(output, path=output.path.with_stem(data_fingerprint([identity(recipe), output.settings])))


def _sample_once(h3: H3, job: Job, file: Path, source: Source) -> Latents:
    if file.exists():
        log.info("It is already sampled, in %s.", file)
        return Latents.load(file).with_recipe(job.recipe)
    named = Output.of(file.with_suffix(".mp4"))  # only for the name of the file that keeps its steps
    resume = resume_file_for(named, None)
    try:
        latents, _ = h3.run(replace(job, save_latents=file), resume=resume)
    except H3Error as error:
        kept = f" {keep_steps(error.progress, named)}" if error.progress else ""
        raise H3Error(f"Cannot make {source} again. {error}{kept}") from None
    resume.remove()
    return latents
