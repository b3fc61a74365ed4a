"""The planner's activation memory against the tensors that one true-size block really holds, on the meta device."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from h3_core.architecture import PUBLISHED_DIT as DIT
from h3_core.attention import sdpa
from h3_core.model.dit import Block, Plan, Slice
from h3_core.model.layers import Rotary
from h3_core.model.packing import Run
from h3_core.parallel.layout import Layout
from h3_core.parallel.mesh import Mesh
from h3_core.parallel.planner import Card, Hardware, Workload, estimate
from h3_core.parallel.sharded import ShardedAttention
from h3_core.weights.naming import Rows
from h3_core.weights.reader import Inventory, Weights

ROWS, META, BF16 = 37_966, torch.device("meta"), torch.bfloat16


class Peak(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.bytes = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        before, after = (
            {x.untyped_storage() for x in tree_leaves(own) if torch.is_tensor(x)} for own in ((args, kwargs), result)
        )
        self.live |= after - before
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.live))
        return result


class Hollow:
    """A link that allocates what a real one would receive."""

    def __init__(self, size):
        self.rank, self.size = 0, size

    def all_to_all(self, send, send_sizes, receive_sizes):
        return send.new_empty(sum(receive_sizes))

    def pass_on(self, send, receive_size):
        both = send, send.new_empty(receive_size)
        return lambda: both[1]


@pytest.mark.parametrize(
    "degrees", [(1, 1, 1), (1, 2, 1), (1, 8, 1), (1, 1, 2), (1, 1, 4), (2, 1, 1), (8, 1, 1), (2, 2, 2)], ids=str
)
def test_the_estimate_covers_the_peak_without_much_to_spare(monkeypatch, degrees):
    # GPUs have a fused norm; here it would decompose into float32 temporaries.
    monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda x, *_: x.new_empty(x.shape))
    layout = Layout(*degrees, (1.0,) * (degrees[0] * degrees[1] * degrees[2]))
    rows, weights = len(layout.rows(0, ROWS)), Weights(Inventory(Rows.INTERLEAVED, Rows.STACKED, {}), META, BF16)
    block = Block(DIT, weights, Slice(layout.heads(0, DIT.heads), layout.ffn(0, DIT.ffn)))
    attention = ShardedAttention(Mesh(layout, 0, *map(Hollow, degrees)), sdpa.FLASH.load(), ROWS, DIT.heads)
    rotary = Rotary(torch.zeros(rows, 3), torch.zeros(16), META, BF16)
    plan = Plan(None, range(0), range(0), [Run(slice(0, rows), 0, 0)], rotary, attention, lambda x: x)
    modulation = torch.empty(2, 1, 1, 3, DIT.hidden, dtype=BF16, device=META)
    with Peak() as peak:
        block.update_(modulation.new_empty(rows, DIT.hidden), modulation, plan)
    planned = estimate(layout, Workload(DIT, ROWS, 2), Hardware((Card("", None, 1.0),) * layout.size, 1, 1)).ranks[0]
    assert 1 <= planned.activations / peak.bytes < 1.25
