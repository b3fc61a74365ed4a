"""The text that `h3-pool plan` prints."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...planner.cost_model import Estimate
from ...planner.hardware import DISK_RATE, Card, Hardware
from ...planner.job_time import Job, JobTime, text_encoder_bytes, video_decoder_bytes
from ...planner.workload import Workload
from ...runtime.memory import GIB, size_text
from ..table import table

PROCESS_BYTES = 2 * GIB  # an allowance of host memory for Python, torch and a device's runtime
FRAME_BYTES = 12  # for each pixel of the finished clip, in float32
MODULATION_VECTORS = 2 * 18  # for each step and block: two streams' timesteps, each with 6 vectors for 3 modalities


@dataclass(frozen=True)
class Basis:
    """Where a plan's figures come from."""

    is_measured: bool  # workers ran on the devices; otherwise these were described
    start_seconds: float
    attention: str  # the kernels' label
    notices: Sequence[str]


@dataclass(frozen=True)
class Report:
    """A plan. `str` gives its text."""

    job: Job
    work: Workload
    hardware: Hardware
    basis: Basis
    chosen: Estimate
    rivals: Sequence[Estimate]
    time: JobTime
    warnings: Sequence[str]

    def __str__(self) -> str:
        paragraphs = [
            f"{self.job.shape}: {self.work.tokens:,} tokens, of which {self.job.text_tokens:,} are text.",
            self._summary(),
            self._stages(),
            self._choice(),
            self._ranks(),
            self._networks(),
            self._host_memory(),
            self._rivals(),
            self._rates(),
            self._assumptions(),
            *self.warnings,
        ]
        return "\n\n".join(paragraphs)

    def _total(self, before_text: float) -> str:
        time = self.time
        others = before_text + time.text + time.conditions + time.decode
        return _span(others + time.sampling.least_seconds, others + time.sampling.most_seconds)

    def _summary(self) -> str:
        first = self._total(self.basis.start_seconds + self.time.first_load)
        later = self._total(self.time.reload)
        return f"Estimated time: {first} s for the first clip, and {later} s for each later one with a new prompt."

    def _stages(self) -> str:
        job = self.job
        time = self.time
        missing = "not counted: no file was given"
        rows = [
            ["Stage", "First clip, s", "Later clips, s", "Work"],
            ["Starting", _seconds(self.basis.start_seconds), "0", f"{len(self.hardware.cards)} worker(s)"],
            [
                "Loading",
                _seconds(time.first_load),
                _seconds(time.reload),
                f"{size_text(job.file_bytes)} from the disk; later, what the devices cannot keep",
            ],
        ]

        def add(stage: str, seconds: str, work: str) -> None:
            rows.append([stage, seconds, seconds, work])

        add("Text", _seconds(time.text), f"{job.text_tokens:,} tokens" if job.networks.text_encoder else missing)
        if job.encoded:
            frames = sum(shape.frames for shape in job.encoded)
            work = f"{frames} frame(s), if they are new" if job.networks.video_vae else missing
            stage = "Hints, keyframes and references" if self.work.controlnets else "Keyframes and references"
            add(stage, _seconds(time.conditions), work)
        add("Sampling", _span(time.sampling.least_seconds, time.sampling.most_seconds), self._steps())
        add("Decoding", _seconds(time.decode), f"{job.shape.frames} frames" if job.networks.video_vae else missing)
        return table(rows)

    def _steps(self) -> str:
        """Describe the steps, like `4 steps: 1 dense at 5.1 s and 3 sparse at 2.9 s`."""
        sampling = self.time.sampling
        shares = self.job.sparse_shares
        kinds = [
            f"{shares.count(share)} {'sparse' if share else 'dense'} at {_seconds(seconds)} s"
            for share, seconds in dict(zip(shares, sampling.step_seconds, strict=True)).items()
        ]
        text = f"{len(shares)} steps: {' and '.join(kinds)}"
        if self.job.cache:
            text += f"; the cache skips {_span(sampling.fewest_skipped, sampling.most_skipped, decimals=False)}"
        return text

    def _choice(self) -> str:
        layout = self.chosen.layout
        text = f"Chosen: {layout}, about {self.chosen.seconds:.3g} s a step."
        if layout.ulysses > 1:
            text += f" Ulysses exchanges the {layout.exchange}, in {layout.head_chunks} head chunk(s)."
        return f"{text} A tenth of each budget, or 2.5 GiB at most, stays in reserve."

    def _ranks(self) -> str:
        sizes = ["Budget", "Weights", "Activations", "Streamed a step", "Sent a step"]
        rows = [["Rank", "Device", *sizes, "Attention, s", "Linear layers, s", "Waiting, s"]]
        for rank, (cost, card) in enumerate(zip(self.chosen.ranks, self.hardware.cards, strict=True)):
            rows.append(
                [
                    str(rank),
                    card.model,
                    "no limit" if card.memory is None else size_text(card.memory),
                    size_text(cost.weights),
                    size_text(cost.activations),
                    f"{cost.streamed_blocks} blocks, {size_text(cost.streamed)}" if cost.streamed else "nothing",
                    size_text(cost.sent),
                    _seconds(cost.time.attention),
                    _seconds(cost.time.linear),
                    _seconds(cost.time.waiting),
                ]
            )
        return table(rows)

    def _networks(self) -> str:
        """Tabulate the memory of each network on the first rank, which takes part in all of them."""
        dit = self.chosen.ranks[0]
        room = self.hardware.cards[0].room
        rows = [
            ["Network on rank 0", "Memory", "Fits"],
            [
                "Transformer and ControlNets" if self.work.controlnets else "Transformer",
                size_text(dit.memory),
                _yes(dit.memory <= room),
            ],
        ]
        needs = {
            "Text encoder": text_encoder_bytes(self.job, self.work.value_bytes),
            "Video decoder": video_decoder_bytes(self.job, self.work.value_bytes),
        }
        for name, need in needs.items():
            if need:
                takes_turns = need <= room < need + dit.weights
                fits = "yes, by turns with the transformer" if takes_turns else _yes(need <= room)
                rows.append([name, size_text(need), fits])
        return table(rows)

    def _host_memory(self) -> str:
        """Say how much RAM the caller's machine needs."""
        dit = self.work.dit
        shape = self.job.shape
        ranks = sum(card.machine == 0 for card in self.hardware.cards)
        steps = len(self.job.sparse_shares)
        modulation = steps * dit.blocks * MODULATION_VECTORS * dit.hidden * self.work.value_bytes
        frames = FRAME_BYTES * shape.frames * shape.height * shape.width
        processes = PROCESS_BYTES * (ranks + 1) + modulation * ranks + frames
        least = processes + self.chosen.from_host
        most = processes + self.job.file_bytes
        text = f"Host RAM: {size_text(least)} to run, and {size_text(most)} to keep every file in the page cache too."
        ram = self.hardware.cards[0].ram
        if ram is None:
            return text
        if ram < least:
            return f"{text} {size_text(ram)} is too little."
        return f"{text} {size_text(ram)} is enough {'for both' if ram >= most else 'to run'}."

    def _rivals(self) -> str:
        rows = [["Layout", "Most memory", "Fits", "Most streamed", "Most sent", "Seconds a step"]]
        for rival in self.rivals:
            rows.append(
                [
                    str(rival.layout),
                    size_text(max(cost.memory for cost in rival.ranks)),
                    _yes(rival.fits),
                    size_text(max(cost.streamed for cost in rival.ranks)),
                    size_text(max(cost.sent for cost in rival.ranks)),
                    f"{rival.seconds:.3g}",
                ]
            )
        return table(rows)

    def _rates(self) -> str:
        heading = "Measured rates" if self.basis.is_measured else "Assumed rates"
        rows = [[heading, "Matmul", "int8 matmul", f"Attention ({self.basis.attention})", "Memory", "Upload", "Link"]]
        link = min(self.hardware.link, self.hardware.network) if len(self.hardware.cards) > 1 else None
        for rank, card in enumerate(self.hardware.cards):
            name = f"Rank {rank}" if self.basis.is_measured else card.model
            row = [name, *_card_rates(card), _gigabytes(link)]
            if row not in rows:
                rows.append(row)
        return table(rows)

    def _assumptions(self) -> str:
        sampling = self.time.sampling
        if self.basis.is_measured:
            lines = ["The rates above, the free memory and the time to start were measured just now. No network ran."]
        else:
            lines = [
                "Nothing was measured. The time to start is assumed, and so is each rate that you did not give. "
                "--int8-ratio and --attention-ratio replace two of them."
            ]
        lines.append(f"The disk is assumed to read {DISK_RATE / 1e9:g} GB/s. Files in the page cache load faster.")
        if self.work.weight_bytes and not self.work.int8:
            lines.append("This transformer's quantised layers are assumed to multiply at the rate of unquantised ones.")
        if self.work.sparse_share:
            lines.append(
                f"Sparse attention is assumed to do {self.work.sparse_density:.0%} of the dense work, plus an "
                "overhead that is fitted to published timings."
            )
        if any(controlnet.passes < controlnet.streams for controlnet in self.work.controlnets):
            lines.append("A ControlNet that acts in only some steps has its time spread evenly over all of them.")
        if sampling.fewest_skipped != sampling.most_skipped:
            lines.append("The cache decides from the clip itself which steps to skip, so sampling has a range.")
        lines.append("The audio VAE and writing the MP4 are not counted. h3-pool tune times real steps.")
        return "\n".join(["Every time and size is an estimate.", *(f"- {line}" for line in lines)])


def _card_rates(card: Card) -> list[str]:
    return [
        f"{card.tflops:.4g} TFLOPS",
        f"{card.int8_tops:.0f} TOPS" if card.int8_tops else "none",
        f"{card.attention_tflops:.4g} TFLOPS",
        _gigabytes(card.memory_rate),
        _gigabytes(card.upload),
    ]


def _gigabytes(rate: float | None) -> str:
    if rate is None:
        return "-"
    return f"{rate / 1e9:.{0 if rate >= 1e11 else 1}f} GB/s"


def _seconds(seconds: float) -> str:
    return f"{seconds:.1f}" if 0 < seconds < 100 else f"{seconds:.0f}"


def _span(least: float, most: float, decimals: bool = True) -> str:
    ends = [_seconds(end) if decimals else str(end) for end in (least, most)]
    return " to ".join(dict.fromkeys(ends))


def _yes(condition: bool) -> str:
    return "yes" if condition else "no"
