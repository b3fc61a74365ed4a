"""The default model at true size on a simulated machine."""

import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import torch

from h3_core import H3, Latents, Lora
from h3_core.model.conditioning import Conditioning, Modality

from .. import shared
from ..holes import write_published
from . import simulate
from .record import Record

TRANSFORMER = "diffusion_models/minimax_h3_fl2va_pruned_int8_convrot.safetensors"
TURBO_LORA = "loras/minimax_h3_fl2v_turbo_4step_v1.0_768p_comfyui_bf16.safetensors"
FILES = (
    TRANSFORMER,
    "text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors",
    "vae/minimax_h3_video_vae_int8_convrot.safetensors",
    "vae/minimax_h3_audio_vae_fp32.safetensors",
    TURBO_LORA,
)
PROMPT_TOKENS = 256
PROMPT = " ".join(["cat"] * PROMPT_TOKENS)
CLIP = {"width": 1344, "height": 768, "frames": 124}
TOKENS = 37_966  # of that prompt and that clip
BLOCKS = 50
BLOCK_WEIGHTS = 5376 * (21504 + 7168 + 28672 + 14336)  # in the four matrices of a block
DECODER_BLOCKS = 36
TILES = 28  # in a frame of that clip


def write_models(folder):
    """A ComfyUI models folder with the four default files and a Turbo LoRA: published headers, and holes for values."""
    for file in FILES:
        write_published(Path(file).stem, folder / file)
    shutil.copytree(shared("h3-release/tokenizer"), folder / "text_encoders/tokenizer", copy_function=shutil.copyfile)
    (folder / "text_encoders/tokenizer").chmod(0o755)
    return folder


class _EnoughStepsError(Exception):
    pass


class Rig:
    """A loaded model, and the record of its workers."""

    def __init__(self, models, h3, simulation):
        self.h3 = h3
        self.simulation = simulation
        self.turbo_lora = Lora(models / TURBO_LORA)

    def step(self, **settings):
        """The record of the second step of a clip. The first also loads weights and tries kernels.

        The prompt is not encoded: importing transformers would take longer than both steps.
        """
        text = Conditioning(torch.zeros(PROMPT_TOKENS, 5120), torch.full((PROMPT_TOKENS,), Modality.TEXT))
        records = []

        def on_step(index, latents):
            records.append(self.simulation.latest())
            if len(records) == 2:
                raise _EnoughStepsError

        with suppress(_EnoughStepsError), mock.patch.object(self.h3, "encode", return_value=text):
            self.h3.generate(PROMPT, **CLIP | {"steps": 4} | settings, on_step=on_step)
        return records[1]

    def decoder_window(self):
        """The record of decoding 22 frames, with the weights already on the card and without the sound."""
        latents = Latents(torch.zeros(1, 24, 7, 48, 84), torch.zeros(1, 32, 2, 37))
        for _ in range(2):
            self.h3.decode(latents)
            steps = self.simulation.latest().steps
        return Record([step for step in steps if not (step.work and step.work.source.startswith("audio_vae"))])


@contextmanager
def rig(machine, kitchen=None, **options):
    """`options` go to `H3.load`."""
    with tempfile.TemporaryDirectory() as folder, simulate(machine, kitchen) as simulation:
        models = write_models(Path(folder))
        with H3.load(models, devices=machine.devices, progress=False, **options) as h3:
            yield Rig(models, h3, simulation)
