"""Train the demo's networks one after another, and write the weights that ship. Each starts from the same seed.

Finished networks are kept in the work folder, so delete a network's file there to train it again.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from . import audio_vae, export, transformer, video_vae

WEIGHTS = Path(__file__).parents[1] / "h3_core" / "checkpoint" / "demo_weights.npz"
SEED = 0
NETWORKS: dict[str, tuple[Callable[[int], dict[str, Tensor]], int]] = {  # how each is trained, and for how many steps
    "transformer": (transformer.train, 6000),
    "video_decoder": (video_vae.train_decoder, 2000),
    "video_encoder": (video_vae.train_encoder, 1000),
    "audio_decoder": (audio_vae.train_decoder, 1000),
    "audio_encoder": (audio_vae.train_encoder, 800),
}


def trained(name: str, work: Path) -> dict[str, Tensor]:
    path = work / f"{name}.safetensors"
    if not path.exists():
        train, steps = NETWORKS[name]
        torch.manual_seed(SEED)
        save_file({key: x.detach().contiguous() for key, x in train(steps).items()}, path)
    return load_file(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m training", description=__doc__)
    parser.add_argument("--work", type=Path, default=Path(".cache/training"), help="the work folder")
    parser.add_argument("--only", choices=NETWORKS, help="train this network alone, so that several can train at once")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # so that the result does not depend on the number of cores
    torch.set_flush_denormal(True)
    if arguments.only:
        trained(arguments.only, arguments.work)
    else:
        export.write({name: trained(name, arguments.work) for name in NETWORKS}, WEIGHTS)


if __name__ == "__main__":
    main()
