"""`h3-pool tune`: its order of trials against made-up times, and the whole command on real workers."""

import re
import shlex

import pytest

from h3_core import H3, cli
from h3_core.cli.app import build_parser
from h3_core.cli.options import load_options
from h3_core.cli.tune.bench import Timing
from h3_core.cli.tune.command import as_flags
from h3_core.cli.tune.descent import find_best
from h3_core.errors import OutOfMemoryError
from h3_core.parallel.layout import Layout

PAIR = ("cuda:0", "cuda:1")


def timer(factors):
    """Times a step at 10 s, multiplied by the factor of each (setting, value) that it has. A factor of None fails."""

    def time(settings):
        seconds = 10.0
        for setting in settings.items():
            if factors.get(setting, 1) is None:
                return None
            seconds *= factors.get(setting, 1)
        degrees = [settings.get(name, usual) for name, usual in (("tensor", 1), ("ulysses", 2), ("ring", 1))]
        layout = Layout(1, 1, 1, (1.0,)) if "devices" in settings else Layout(*degrees, (1.0, 1.0))
        return Timing(settings, "kernel", layout, settings.get("transport", "nccl"), seconds, 0, 0.0)

    return time


def test_the_defaults_stay_unless_something_is_clearly_faster():
    winners = find_best(timer({("attention", "fa"): 0.99, ("head_chunks", 7): 0.99}), PAIR, 56)
    assert winners.exact.settings == {}


def test_gains_add_up_around_failures_and_an_inexact_kernel_never_wins_among_the_exact():
    factors = {("attention", "int8"): 0.5, ("attention", "fast"): None, ("exchange", "qkv"): None, ("tensor", 2): None}
    factors |= {("exchange", "input"): 0.9, ("head_chunks", 7): 0.9, ("transport", "host"): 0.9}
    winners = find_best(timer(factors), PAIR, 56)
    expected = {"tensor": 1, "ulysses": 2, "ring": 1, "exchange": "input", "head_chunks": 7, "transport": "host"}
    assert winners.exact.settings == expected
    assert winners.inexact.settings == expected | {"attention": "int8"}


def test_one_device_wins_where_the_link_is_too_slow():
    winners = find_best(timer({("devices", "cuda:0"): 0.8}), PAIR, 56)
    assert winners.exact.settings == {"devices": "cuda:0"}


def test_the_printed_flags_give_the_same_settings():
    settings = {"attention": "int8", "ulysses": 2, "exchange": "int8 input", "head_chunks": 7, "transport": "host"}
    arguments = build_parser().parse_args(shlex.split(f"generate --model demo --prompt a {as_flags(settings)}"))
    assert load_options(arguments) == settings


def test_it_times_real_workers_and_goes_on_after_a_layout_that_fails(monkeypatch, capsys):
    sample = H3.sample

    def sample_unless_ring(h3, *arguments):
        if h3.execution.parallel.ring > 1:
            h3.pool.workers.group.stop()
            raise OutOfMemoryError("Rank 1 ran out of memory.")
        return sample(h3, *arguments)

    monkeypatch.setattr(H3, "sample", sample_unless_ring)
    flags = "--devices cpu,cpu --model demo --width 64 --height 64 --frames 5"
    assert cli.main(["tune", *flags.split()]) == 0
    output = capsys.readouterr().out
    timed = set(re.findall(r"^\| \w+: .*?\| (.*?) +\| (\w*) +\|", output, re.MULTILINE))
    layouts = {layout.partition(",")[0] for layout, _ in timed}
    assert layouts >= {"Ulysses 2 (qkv", "Ulysses 2 (input", "TP 2", "one rank"} and "Ring 2" not in layouts
    assert {transport for _, transport in timed} >= {"gloo", "host"}
    assert "Left out: --tensor 1 --ulysses 1 --ring 2. Rank 1 ran out of memory." in output.replace(
        "--attention sdpa ", ""
    )
    assert "Not available: --attention int8" in output
    assert output.count("use this") == 1 and "Inexact" not in output


@pytest.mark.parametrize(
    ("flags", "message"), [("--devices cpu,remote", "this machine's devices only"), ("--memory lots", "Give a size")]
)
def test_a_mistake_is_refused_before_anything_starts(no_workers, capsys, flags, message):
    assert cli.main(["tune", *flags.split()]) == 1
    assert message in capsys.readouterr().err
