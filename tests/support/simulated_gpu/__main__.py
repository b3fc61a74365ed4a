"""Print the counts and the estimated time of one step of the standard clip, or of one window of its decoding."""

import argparse
from collections import Counter

from h3_core import SparseConfig

from .. import oldest_kitchen
from . import Machine, estimated_seconds, jobs, races
from .machine import CARDS, GIB


def parse_arguments():
    parser = argparse.ArgumentParser("python -m support.simulated_gpu", description=__doc__)
    parser.add_argument("--card", choices=CARDS, default="RTX 4090")
    parser.add_argument("--cards", type=int, default=1)
    parser.add_argument("--windows", action="store_true")
    parser.add_argument("--link", type=float, default=10, help="GB/s in each direction")
    parser.add_argument("--oldest-kitchen", action="store_true")
    parser.add_argument("--attention", default="auto")
    parser.add_argument("--sol", action="store_true", help="with sparse attention")
    parser.add_argument("--lora", action="store_true", help="with the Turbo LoRA")
    parser.add_argument("--decoder", action="store_true", help="count a decoder block of 4 tiles instead")
    for name, default in jobs.CLIP.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def print_profile(record, machine, blocks):
    calls, moved, seconds = Counter(), Counter(), Counter()
    for work in record.work:
        key = f"{work.kind:<11} {work.backend:<13} {work.name:<36} {work.source}"
        calls[key] += 1 / blocks
        moved[key] += work.bytes / blocks
        seconds[key] += machine.seconds(work) / blocks
    print(f"{'calls':>7} {'GB':>7} {'ms':>7}  in a block on the first card; times are estimates")
    for key, its_seconds in seconds.most_common(25):
        print(f"{calls[key]:7.1f} {moved[key] / 1e9:7.3f} {its_seconds * 1e3:7.2f}  {key}")


def main():
    arguments = parse_arguments()
    machine = Machine(arguments.card, arguments.cards, arguments.windows, arguments.link * 1e9)
    kitchen = oldest_kitchen() if arguments.oldest_kitchen else None
    with jobs.rig(machine, kitchen, attention=arguments.attention) as rig:
        settings = {name: getattr(arguments, name) for name in jobs.CLIP}
        if arguments.lora:
            settings["loras"] = [rig.turbo_lora]
        if arguments.sol:
            settings["sparse"] = SparseConfig(start=0.0)
        record = rig.decoder_window() if arguments.decoder else rig.step(**settings)
        whole = rig.simulation.whole()

    first = record.on_card(0)
    blocks = jobs.DECODER_BLOCKS * jobs.TILES / 4 / machine.cards if arguments.decoder else jobs.BLOCKS
    print_profile(first, machine, blocks)
    print(f"In a block: {first.bytes('pass') / blocks / 1e9:.2f} GB of memory passes, ", end="")
    print(f"{first.quantised_rows / blocks:.0f} rows quantised, {first.launches / blocks:.0f} launches, ", end="")
    print(f"{first.synchronisations / blocks:.1f} host synchronisations")
    print(f"Peak memory: {record.peak_bytes / GIB:.2f} GiB")
    print(f"Estimated time: {estimated_seconds(record, machine):.2f} s")
    print(f"Fallbacks: {dict(whole.fallbacks) or 'none'}")
    print("Races:", *races(whole, machine) or ["none"], sep="\n  ")


main()
