"""Recognising few-step ("Turbo") LoRAs. Most record their steps and shifts nowhere but in their file's name."""

import re
from collections.abc import Mapping

from ..sampling.distillation import DistillSpec
from ..sampling.schedule import AUDIO_SHIFT, VIDEO_SHIFT

LIGHTX2V_768P_VIDEO_SHIFT = 6.0
LARRYVRH_STEPS = 8  # its files take 4 to 8
PIKA_FLEX_SIGMAS = (1.0, 0.75, 0.5, 0.25, 0.1, 0.04, 0.0)
MOST_STEPS = 16  # a name that gives more than this counts the steps of its training

# These are searched for in the name, in lower case.
_FEW_STEP_WORD = r"turbo|lightx2v|lightning|distill|dmd|flashgen|fasth3|(?<![a-z])(lcm|acc|hyper)(?![a-z])"
# "8step", "4-steps", "turbo4step" or "4step768p". The numbers in "h3_step_600" and "v4_step600" are no counts.
_STEPS = r"(?<![v\d])(?<!\d\.)(?!(?<=[a-z])\d+[ _-])([1-9]\d?)[ _-]?steps?(?!s?\d+(?![\dp]))"
_LIGHTX2V = r"lightx2v|(fl2v|ref2v)a?.turbo"
_LARRYVRH = r"turbo.v\d+.step\d+|turbo.*ema.ckpt\d+"
_PIKA_FLEX = r"pika([^a-z].*|h3.*)?flex"


def turbo_spec(name: str, metadata: Mapping[str, str]) -> DistillSpec:
    """Return the sampling settings that a LoRA's file name implies. An ordinary LoRA's has none."""

    def mentions(pattern: str) -> bool:
        return re.search(pattern, name.lower()) is not None

    if mentions(_PIKA_FLEX):
        caveat = (
            f"{name} was distilled for a sampler that adds fresh noise at each step, which ours do not. For its best "
            "results, sample it as a MODEL with ComfyUI's lcm sampler."
        )
        return DistillSpec(name, PIKA_FLEX_SIGMAS, VIDEO_SHIFT, AUDIO_SHIFT, caveat=caveat)
    match = re.search(_STEPS, name.lower())
    steps = int(match[1]) if match and int(match[1]) <= MOST_STEPS else None
    if steps and mentions(_LIGHTX2V):
        video_shift = LIGHTX2V_768P_VIDEO_SHIFT if mentions("768p") else VIDEO_SHIFT
        return DistillSpec(name, _even_sigmas(steps), video_shift, AUDIO_SHIFT)
    if steps and mentions(_FEW_STEP_WORD):
        return DistillSpec(name, _even_sigmas(steps))
    if mentions(_LARRYVRH):
        return DistillSpec(name, _even_sigmas(LARRYVRH_STEPS))
    is_lightx2v_conversion = {"qkv_fusion", "training_scale"} <= metadata.keys()
    if steps or mentions(_FEW_STEP_WORD) or is_lightx2v_conversion:
        caveat = (
            f"{name} may be a few-step LoRA, but its steps are unknown. If it is one, set steps, and the shifts if its "
            "authors give any."
        )
        return DistillSpec(name, caveat=caveat)
    return DistillSpec(name)


def _even_sigmas(steps: int) -> tuple[float, ...]:
    return tuple(1 - index / steps for index in range(steps + 1))
