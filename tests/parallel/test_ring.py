import weakref

import torch

from h3_core.attention.backends import sdpa
from h3_core.parallel.ring import ring_attention
from support.formula import attention


def test_the_next_chunk_travels_during_compute_and_only_two_are_held():
    rows, events, chunks = [5, 9, 2, 7], [], []
    q, k, v = (4 * torch.randn(sum(rows), 2, 8, generator=torch.Generator().manual_seed(seed)) for seed in range(3))
    packets = [torch.stack(pair).flatten() for pair in zip(k.split(rows), v.split(rows), strict=True)]

    class Neighbour:
        rank, size = 0, 4

        def ring_send_recv(self, send, receive_size):
            events.append("start")
            arriving = packets.pop().clone()
            assert len(arriving) == receive_size
            chunks.extend(weakref.ref(x.untyped_storage()) for x in (send, arriving))
            assert len({id(chunk()) for chunk in chunks if chunk() is not None}) == 2
            return lambda: events.append("wait") or (send, arriving)[1]

    def attend(*arguments):
        events.append("compute")
        return sdpa.CPU_FLASH.load()(*arguments)

    out = ring_attention(Neighbour(), attend, q[:5], k[:5], v[:5], rows)
    assert events == ["start", "compute", "wait"] * 3 + ["compute"]
    torch.testing.assert_close(out, attention(q[:5], k, v)[0], atol=1e-4, rtol=0)
