"""Our own sampling loop on a session, with guidance and masks. It can be stopped after any step, and go on later."""

from collections import deque
from collections.abc import Iterator

from ..cache import spectrum
from ..cache.config import SPECTRUM, CacheConfig
from ..geometry import ClipShape, Latents
from ..model.conditioning import Conditioning
from ..model.packing import latents_to_tokens, tokens_to_latents
from ..sampling import samplers
from ..sampling.guidance import Guidance, guided
from ..sampling.inpaint import Source, inpainting, masked
from ..sampling.step_output import StepOutput
from .progress import Forward, Progress
from .session import Session


class SamplingLoop:
    """One clip's way from noise to latents."""

    def __init__(
        self,
        session: Session,
        conditioning: Conditioning,
        shape: ClipShape,
        source: Source | None = None,
        guidance: Guidance | None = None,
    ) -> None:
        self._session = session
        self._shape = shape
        self._source = source
        self._cfg = guidance.cfg if guidance else 1.0
        # The prompt, and the negative prompt if it counts. Each is a sequence of its own, with its own cache.
        self._prompts = [conditioning] if guidance is None or self._cfg == 1 else [conditioning, guidance.negative]
        if source is not None:
            self._prompts = [masked(prompt, *(source.masks or (None, None))) for prompt in self._prompts]
        depth = remembered_steps(session.sampling.working_cache)
        self._forwards = [deque[Forward](maxlen=depth) for _ in self._prompts]
        self._last: tuple[samplers.Step, tuple[Forward, ...]] | None = None

    def steps(self, noise: Latents, resume: Progress | None = None) -> Iterator[StepOutput]:
        """Yield after each step. `noise` is the run's starting noise, also when it resumes."""
        sampling, source = self._session.sampling, self._source
        tokens = latents_to_tokens(noise)
        predict = self._predictor(0)
        if len(self._prompts) > 1:
            predict = guided(predict, self._predictor(1), self._cfg)
        if source is not None and source.masks is not None:
            predict = inpainting(predict, self._prompts[0], source, tokens)
        clean = latents_to_tokens(source.latents) if source else None
        after = self._restore(resume) if resume else None
        for step in samplers.sample(predict, tokens, sampling.schedule, sampling.sampler, clean, after):
            self._last = step, tuple(forward for forwards in self._forwards for forward in forwards)
            yield StepOutput(step, self._shape)

    def progress(self) -> Progress | None:
        """Return a copy of the state after the last step that this loop finished, or None if it has finished none."""
        if self._last is None:
            return None
        step, forwards = self._last
        done = step.index + 1
        latents, report = tokens_to_latents(*step.latents, self._shape), self._session.report()
        if done == step.total:
            return Progress(done, latents, report)
        denoised = tokens_to_latents(*step.denoised, self._shape)
        decisions = tuple(self._session.decisions[index] for index in range(done))
        return Progress(done, latents, report, denoised=denoised, decisions=decisions, forwards=forwards)

    def _predictor(self, batch_item: int) -> samplers.Predict:
        session, forwards = self._session, self._forwards[batch_item]

        def predict(x: Latents, video_sigma: float, audio_sigma: float) -> Latents:
            prompt = self._prompts[batch_item]
            velocity = session.predict_tokens(prompt, self._shape, x, video_sigma, audio_sigma, batch_item)
            if forwards.maxlen and not session.last_decision.reused:
                step = session.sampling.schedule.sigmas.index(video_sigma)
                forwards.append(Forward(step, batch_item, tokens_to_latents(*x, self._shape)))
            return velocity

        return predict

    def _restore(self, resume: Progress) -> samplers.Step:
        """Bring the cache back to its state after the last finished step, and return that step.

        The cache lives on the workers and is far too large to save. But it depends only on the last few forwards that
        it computed, so those are run again.
        """
        assert resume.denoised is not None
        session = self._session
        schedule, cache = session.sampling.schedule, session.sampling.working_cache
        session.decisions.update(enumerate(resume.decisions))
        will_skip = cache is not None and (cache.mask is None or not all(cache.flags[resume.steps_done :]))
        for forward in resume.forwards if will_skip else ():
            prompt, x = self._prompts[forward.batch_item], latents_to_tokens(forward.latents)
            sigma = schedule.sigmas[forward.step]
            session.predict_tokens(prompt, self._shape, x, sigma, batch_item=forward.batch_item, replay=True)
            self._forwards[forward.batch_item].append(forward)
        latents, denoised = latents_to_tokens(resume.latents), latents_to_tokens(resume.denoised)
        return samplers.Step(resume.steps_done - 1, schedule.steps, latents, denoised)


def remembered_steps(cache: CacheConfig | None) -> int:
    """Return on how many of the last computed steps a cache's state depends."""
    if cache is None:
        return 0
    return spectrum.most_states(cache.flags) if cache.method == SPECTRUM else cache.taylor_order + 1
