"""An estimate of a whole job's time, stage by stage."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..cache.config import CacheConfig
from ..geometry import ClipShape
from . import footprints, network_time
from .cost_model import Estimate, estimate
from .hardware import DISK_RATE, Hardware
from .network_time import Networks
from .workload import Workload


@dataclass(frozen=True)
class Job:
    """One clip, from its prompt to its frames."""

    shape: ClipShape
    networks: Networks
    file_bytes: int  # of all the networks and LoRAs
    text_tokens: int  # the prompt's, and those that stand for pictures
    shown_tokens: Sequence[int]  # of each picture, or group of video frames, that the text encoder is shown
    encoded: Sequence[ClipShape]  # the keyframes, references and hints that the video VAE encodes
    sparse_shares: Sequence[float]  # for each step, the share of its blocks whose attention is sparse
    cache: CacheConfig | None  # fitted to these steps


@dataclass(frozen=True)
class Sampling:
    """The sampling stage. Where the cache decides from the data, the fewest and the most skipped steps differ."""

    step_seconds: tuple[float, ...]  # of each step, if it is computed whole
    fewest_skipped: int
    most_skipped: int
    least_seconds: float
    most_seconds: float


@dataclass(frozen=True)
class JobTime:
    """The seconds of each stage."""

    first_load: float  # of every file, from the disk
    reload: float  # in a later job: of the weights that the devices cannot keep
    text: float
    conditions: float
    sampling: Sampling
    decode: float

    @property
    def later_clip(self) -> float:
        """The seconds of a clip after the first, if a cache that decides from the data skips a middling number."""
        sampling = (self.sampling.least_seconds + self.sampling.most_seconds) / 2
        return self.reload + self.text + self.conditions + sampling + self.decode


def job_time(job: Job, chosen: Estimate, work: Workload, hardware: Hardware) -> JobTime:
    """Estimate a job that runs in the chosen layout. A network whose file was not given takes no time."""
    networks = job.networks
    cards = hardware.cards
    text = conditions = decode = 0.0
    if networks.text_encoder:
        text = network_time.text_seconds(networks, cards[0], job.text_tokens, job.shown_tokens)
    if networks.video_vae:
        conditions = sum(network_time.encode_seconds(networks.video_vae, cards, shape) for shape in job.encoded)
        decode = network_time.decode_seconds(networks, cards, job.shape, work.value_bytes)
    return JobTime(
        first_load=job.file_bytes / DISK_RATE,
        reload=_reload_seconds(job, chosen, work, hardware),
        text=text,
        conditions=conditions,
        sampling=_sampling(job, chosen, work, hardware),
        decode=decode,
    )


def _sampling(job: Job, chosen: Estimate, work: Workload, hardware: Hardware) -> Sampling:
    seconds_by_share = {
        share: estimate(chosen.layout, work.at_sparse_share(share), hardware).seconds
        for share in set(job.sparse_shares)
    }
    step_seconds = tuple(seconds_by_share[share] for share in job.sparse_shares)
    total = sum(step_seconds)
    if job.cache is None:
        return Sampling(step_seconds, 0, 0, total, total)

    saved_share = job.cache.share_saved(skipped_steps=1, steps=1, blocks=work.dit.blocks)
    fewest = _skipped_steps(job.cache, len(step_seconds), when_unsure=False)
    most = _skipped_steps(job.cache, len(step_seconds), when_unsure=True)
    return Sampling(
        step_seconds,
        fewest_skipped=len(fewest),
        most_skipped=len(most),
        least_seconds=total - saved_share * sum(step_seconds[step] for step in most),
        most_seconds=total - saved_share * sum(step_seconds[step] for step in fewest),
    )


def _skipped_steps(cache: CacheConfig, steps: int, when_unsure: bool) -> list[int]:
    """List the steps that the cache skips. `when_unsure` stands in for each decision that depends on the data."""
    skipped = []
    in_a_row = 0
    for step in range(steps):
        skips = cache.skips(step, in_a_row)
        if when_unsure if skips is None else skips:
            skipped.append(step)
            in_a_row += 1
        else:
            in_a_row = 0
    return skipped


def text_encoder_bytes(job: Job, value_bytes: int) -> int:
    """Estimate the memory that the text encoder needs with every layer streamed."""
    if job.networks.text_encoder is None:
        return 0
    shown_tokens = sum(job.shown_tokens)
    pixels = shown_tokens * footprints.PIXELS_PER_TOKEN
    return footprints.text_encoder(job.networks.text_encoder, value_bytes, job.text_tokens - shown_tokens, pixels)


def video_decoder_bytes(job: Job, value_bytes: int) -> int:
    """Estimate the memory that the video decoder needs with all its blocks on the device."""
    if job.networks.video_vae is None:
        return 0
    working = footprints.video_decoder(job.networks.video_vae, value_bytes, job.shape.width * job.shape.height)
    return job.networks.decoder_bytes + working


def _reload_seconds(job: Job, chosen: Estimate, work: Workload, hardware: Hardware) -> float:
    """Estimate the uploads of a later job to the first rank, which runs every network.

    Spare memory goes to the DiT first, then to the video decoder, and last to the text encoder.
    """
    card = hardware.cards[0]
    dit = chosen.ranks[0]
    networks = job.networks
    spare = max(0, card.room - dit.memory)
    decoder = max(0, networks.decoder_bytes - spare)
    text_layers = max(0, networks.text_layer_bytes - max(0, spare - networks.decoder_bytes))
    largest_other = max(text_encoder_bytes(job, work.value_bytes), video_decoder_bytes(job, work.value_bytes))
    evicted_blocks = min(dit.weights, max(0, dit.weights + largest_other - card.room))

    uploaded = decoder + text_layers + evicted_blocks
    if card.ram is not None and uploaded + chosen.from_host > card.ram:  # the page cache cannot hold them
        return max(card.upload_seconds(uploaded), uploaded / DISK_RATE)
    return card.upload_seconds(uploaded)
