"""The host-staged transport: ranks of one machine exchange through shared memory, with no NCCL and no peer access.

Every rank owns an outbox with a slot for each member. An exchange goes in rounds: fill the slots, meet, and read the
peers' slots. Outboxes have two halves used in turn, so one meeting a round is enough: nobody can be refilling a half
that a slower rank still reads.
"""

import mmap
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from ..devices import Device
from .layout import divide

OUTBOX_BYTES = 64 * 2**20
SHARED_MEMORY = Path("/dev/shm")


def _share(name: str, size: int, group: dist.ProcessGroup, scratch: Path) -> mmap.mmap:
    """Map the same zeroed memory in every member. It has no name left on return, so a crash cannot leak it."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=name)
    in_memory = torch.zeros(1)
    try:
        if group.rank() == 0:
            in_memory += _reserve(SHARED_MEMORY / name, size)
            if not in_memory:  # no /dev/shm, or a container's small one
                with (scratch / name).open("xb") as file:
                    file.write(bytes(size))
        dist.all_reduce(in_memory, group=group)
        with ((SHARED_MEMORY if in_memory else scratch) / name).open("r+b") as file:
            memory = mmap.mmap(file.fileno(), size)
        dist.barrier(group=group)
    finally:
        for folder in (SHARED_MEMORY, scratch):
            (folder / name).unlink(missing_ok=True)
    return memory


def _reserve(path: Path, size: int) -> bool:
    """Claim the space now: writing to a page that a full tmpfs cannot back kills the process."""
    if not path.parent.is_dir():
        return False
    descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    try:
        os.posix_fallocate(descriptor, 0, size)
    except OSError:
        return False
    finally:
        os.close(descriptor)
    return True


class HostLink:
    """`group` is a gloo group, used only to meet. `name` is the same for all members and unique to the group."""

    def __init__(self, group: dist.ProcessGroup, device: Device, name: str, scratch: Path) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._group, self._device = group, device
        self._slot = OUTBOX_BYTES // (2 * self.size) // mmap.PAGESIZE * mmap.PAGESIZE
        memory = torch.frombuffer(_share(name, 2 * self.size**2 * self._slot, group, scratch), dtype=torch.uint8)
        device.pin(memory)
        self._slots = memory.view(2, self.size, self.size, self._slot)  # [half, sender, receiver, byte]
        self._half = 0
        self._background = ThreadPoolExecutor(1)

    def _exchange(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> None:
        """Flat tensors by peer. Copies to and from host memory block, so a slot is whole when its copy returns."""
        outgoing = {peer: x.view(torch.uint8) for peer, x in sends.items() if x.numel()}
        incoming = {peer: x.view(torch.uint8) for peer, x in receives.items() if x.numel()}
        start, more = 0, True
        while more:
            window, slots = slice(start, start + self._slot), self._slots[self._half]
            for peer, data in outgoing.items():
                slots[self.rank, peer, : len(data[window])].copy_(data[window])
            start += self._slot
            unsent = torch.tensor([sum(len(data) > start for data in outgoing.values())])
            dist.all_reduce(unsent, group=self._group)  # the meeting, which also tells whether a round follows
            for peer, data in incoming.items():
                data[window].copy_(slots[peer, self.rank, : len(data[window])])
            self._half, more = 1 - self._half, bool(unsent)

    def all_to_all(self, send: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]) -> Tensor:
        received = send.new_empty(sum(receive_sizes))
        sends, receives = (
            dict(enumerate(send.split(list(send_sizes)))),
            dict(enumerate(received.split(list(receive_sizes)))),
        )
        receives.pop(self.rank).copy_(sends.pop(self.rank))
        self._exchange(sends, receives)
        return received

    def all_reduce(self, x: Tensor) -> Tensor:
        """Each member sums one run for everybody, so all end with the same bits."""
        flat = x.view(-1)
        sizes = [len(run) for run in divide(len(flat), [1] * self.size, least=0)]
        runs = dict(enumerate(flat.split(sizes)))
        own = runs.pop(self.rank)
        own.copy_(self.all_to_all(flat, sizes, [len(own)] * self.size).view(self.size, len(own)).sum(0))
        self._exchange(dict.fromkeys(runs, own), runs)
        return x

    def pass_on(self, send: Tensor, receive_size: int) -> Callable[[], Tensor]:
        received = send.new_empty(receive_size)
        side_stream = self._device.side_stream()

        def transfer() -> Tensor:
            with side_stream():
                self._exchange({(self.rank + 1) % self.size: send}, {(self.rank - 1) % self.size: received})
            return received

        return self._background.submit(transfer).result
