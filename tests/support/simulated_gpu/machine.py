"""The cards and platforms that can be simulated, and the stated rates from which times are estimated."""

from dataclasses import dataclass

GIB = 2**30
DRIVER_BYTES = int(1.1 * GIB)  # of a card's memory, for the driver, the CUDA context and the desktop
LAUNCH_SECONDS = 10e-6  # that the host needs to queue a kernel or a copy
HOST_COPY_RATE = 9.6e9  # bytes a second, between ordinary host memory and anywhere else

# How fast each attention kernel is beside flash attention. docs/simulated-gpu.md gives the sources.
ATTENTION_SPEED = {"flash": 1.0, "cudnn": 1.0, "efficient": 1 / 1.75, "int8": 2.76, "sol": 2.76 * 3.5}


@dataclass(frozen=True)
class Card:
    capability: tuple[int, int]
    gib: int
    memory_rate: float  # bytes a second
    int8_rate: float  # operations a second
    half_rate: float  # the same for 16-bit matmuls, convolutions and flash attention
    float_rate: float  # the same in float32


CARDS = {
    "H100": Card((9, 0), 80, 2.8e12, 900e12, 600e12, 45e12),
    "RTX 3090": Card((8, 6), 24, 0.83e12, 220e12, 67e12, 22e12),
    "RTX 4090": Card((8, 9), 24, 0.9e12, 500e12, 155e12, 50e12),
    "RTX 5060 Ti": Card((12, 0), 16, 0.4e12, 150e12, 45e12, 15e12),
    "RTX 5070 Ti": Card((12, 0), 16, 0.8e12, 270e12, 83e12, 27e12),
    "RTX 5090": Card((12, 0), 32, 1.6e12, 645e12, 197e12, 64e12),
}


@dataclass(frozen=True)
class Machine:
    """Equal cards with no peer access. As Windows, it has no Triton, no flash attention in torch and no NCCL."""

    model: str = "RTX 4090"
    cards: int = 1
    windows: bool = False
    link_rate: float = 10e9  # bytes a second in each direction, between one card and pinned host memory

    @property
    def card(self):
        return CARDS[self.model]

    @property
    def devices(self):
        return ",".join(f"cuda:{index}" for index in range(self.cards))

    def seconds(self, work):
        """Estimate how long a kernel or a copy takes when nothing else is in its way."""
        if work.kind == "host copy":
            return work.bytes / HOST_COPY_RATE
        if work.kind in ("upload", "download"):
            return work.bytes / (self.link_rate if work.backend == "pinned" else min(self.link_rate, HOST_COPY_RATE))
        card = self.card
        rates = {8: card.int8_rate, 16: card.half_rate, 32: card.float_rate}
        rate = rates[work.bits] * ATTENTION_SPEED.get(work.backend.removeprefix("kitchen "), 1.0)
        return max(work.operations / rate, work.bytes / card.memory_rate)
