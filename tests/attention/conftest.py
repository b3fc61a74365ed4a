import itertools

import pytest

from h3_core.devices import Device


@pytest.fixture
def posing():
    """A CPU that claims to be another vendor's device, so that stand-in kernels can run on it."""

    def make(vendor, generation=0, seconds=()):
        device = Device("cpu")
        device.vendor, device.generation = vendor, generation
        times = itertools.chain(seconds, itertools.repeat(1.0))
        device.race = lambda works: [next(times) for _ in works]
        return device

    return make
