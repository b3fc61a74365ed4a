"""Hardware that is described on the command line instead of measured, and the rates that are assumed for it."""

import re
from dataclasses import dataclass, replace

from ...errors import H3Error, positive_number, whole_number
from ...planner.hardware import Card, Hardware
from ...runtime.devices import MAX_DEVICES
from ...runtime.memory import GIB
from ..flags import LINK_GB, NETWORK_GB

UPLOAD_GB = 6.0  # from ordinary host memory, if the link is no slower


@dataclass(frozen=True)
class Ratios:
    """A kind of card's rates, as multiples of its bfloat16 matmul rate. docs/layouts.md gives the sources."""

    int8_matmul: float
    exact_attention: float
    int8_attention: float
    memory: float  # GB/s for each TFLOPS


# GeForce cards multiply 16-bit values at half rate, so int8 gains twice as much on them.
CONSUMER = Ratios(int8_matmul=3.0, exact_attention=1.0, int8_attention=2.76, memory=7.0)
DATA_CENTRE = Ratios(int8_matmul=1.5, exact_attention=0.8, int8_attention=1.1, memory=4.0)
CONSUMER_GIB = 32  # a card with at most this memory
CONSUMER_TFLOPS = 250  # and at most this rate is taken for a GeForce card


def describe(
    cards: str,
    link: float = LINK_GB,
    machines: int = 1,
    network: float = NETWORK_GB,
    ram: float | None = None,
    int8_ratio: float | None = None,
    attention_ratio: float | None = None,
    *,
    int8_attention: bool = False,
) -> Hardware:
    """Make the hardware that the flags of these names describe. `int8_attention` says which kernel the run takes."""
    link = positive_number("--link", link)
    described = []
    for entry in cards.split(","):
        count, gib, tflops = _parse_cards(entry)
        ratios = CONSUMER if gib <= CONSUMER_GIB and tflops <= CONSUMER_TFLOPS else DATA_CENTRE
        usual_attention = ratios.int8_attention if int8_attention else ratios.exact_attention
        card = Card(
            f"{gib:g} GiB card at {tflops:g} TFLOPS",
            free=max(1, int(gib * GIB)),
            tflops=tflops,
            upload=min(link, UPLOAD_GB) * 1e9,
            ram=None if ram is None else int(positive_number("--ram", ram) * GIB),
            int8=True,
            int8_tops=tflops * _ratio("--int8-ratio", int8_ratio, ratios.int8_matmul),
            memory_rate=tflops * ratios.memory * 1e9,
            attention_tflops=tflops * _ratio("--attention-ratio", attention_ratio, usual_attention),
        )
        described += [card] * count
    whole_number("The number of cards", len(described), 1, MAX_DEVICES)
    whole_number("--machines", machines, 1, len(described))
    placed = (replace(card, machine=index * machines // len(described)) for index, card in enumerate(described))
    return Hardware(tuple(placed), link * 1e9, (positive_number("--network", network) if machines > 1 else link) * 1e9)


def _parse_cards(entry: str) -> tuple[int, float, float]:
    """Parse COUNTxGIB@TFLOPS."""
    match = re.fullmatch(r"\s*(\d{1,3})x(\d{1,4}(?:\.\d+)?)(?:gi?b)?@(\d{1,6}(?:\.\d+)?)\s*", entry.lower())
    if not match:
        raise H3Error(
            f"--cards has {entry!r}. Write COUNTxGIB@TFLOPS, with the bfloat16 rate: 2x24@165 is two RTX 4090s."
        )
    gib = positive_number("A card's memory", float(match[2]))
    tflops = positive_number("A card's TFLOPS", float(match[3]))
    return int(match[1]), gib, tflops


def _ratio(flag: str, given: float | None, usual: float) -> float:
    return usual if given is None else positive_number(flag, given)
