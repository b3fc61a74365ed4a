"""The fast path's counts and estimates: default int8 files, 38k tokens, real workers on simulated RTX 4090s.

A count for a block is a whole step's, divided by the blocks, so the embedding and the output head count against it.
"""

from types import SimpleNamespace

import pytest

from h3_core import SparseConfig
from support.simulated_gpu import Machine, estimated_seconds, jobs
from support.simulated_gpu.jobs import BLOCKS, TOKENS

ONE_CARD = Machine("RTX 4090")
TWO_CARDS = Machine("RTX 4090", cards=2, link_rate=10e9)


def gigabytes_of_passes(step):
    return step.bytes("pass") / BLOCKS / 1e9


def fast_step(rig):
    step = rig.step(sparse=SparseConfig(method="sol", start=0.0), loras=[rig.turbo_lora])
    assert set(step.backends("attention")) == {"kitchen sol"}
    return step


@pytest.fixture(scope="module")
def one_card():
    with jobs.rig(ONE_CARD) as rig:
        return SimpleNamespace(exact=rig.step(), fast=fast_step(rig), decoder=rig.decoder_window())


@pytest.fixture(scope="module")
def two_cards():
    with jobs.rig(TWO_CARDS) as rig:
        return SimpleNamespace(exact=rig.step(), fast=fast_step(rig))


@pytest.fixture(scope="module")
def windows():
    with jobs.rig(Machine("RTX 4090", windows=True)) as rig:
        return rig.step()


def test_a_token_is_quantised_four_times_in_a_block(one_card, two_cards, windows):
    for step in (one_card.exact, two_cards.exact, windows):
        assert step.quantised_rows == 4 * TOKENS * BLOCKS


def test_a_block_makes_at_most_12_5_gb_of_memory_passes_with_triton(one_card):
    assert "triton" in one_card.exact.backends("pass")
    assert gigabytes_of_passes(one_card.exact) <= 12.5


def test_a_block_makes_at_most_14_3_gb_of_memory_passes_without_triton(windows):
    assert "triton" not in windows.backends("pass")
    assert gigabytes_of_passes(windows) <= 14.3


@pytest.mark.parametrize("rank", [0, 1])
def test_each_of_two_ranks_makes_at_most_9_gb_of_memory_passes_in_a_block(two_cards, rank):
    assert gigabytes_of_passes(two_cards.exact.on_card(rank)) <= 9


def test_a_decoder_block_of_4_tiles_makes_at_most_0_8_gb_of_memory_passes(one_card):
    blocks = jobs.DECODER_BLOCKS * jobs.TILES / 4
    assert one_card.decoder.bytes("pass") / blocks / 1e9 <= 0.8


def test_an_exact_run_decodes_with_exact_attention(one_card):
    assert one_card.decoder.backends("attention").keys() == {"flash"}


def test_two_cards_are_estimated_at_1_85_times_one_with_sol_and_a_turbo_lora(one_card, two_cards):
    assert estimated_seconds(one_card.fast, ONE_CARD) / estimated_seconds(two_cards.fast, TWO_CARDS) >= 1.85
