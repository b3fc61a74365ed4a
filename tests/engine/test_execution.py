import pytest
import torch

from h3_core import H3Error
from h3_core.engine.execution import ExecutionConfig
from h3_core.pool.pool import Workers
from h3_core.runtime.devices import DeviceFacts

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def workers(device, *bfloat16):
    return Workers(
        None, tuple(DeviceFacts(device, "Card", 1.0, has, True, ()) for has in bfloat16), (), "host", 1.0, 1.0, {}
    )


@pytest.mark.parametrize(
    ("pool", "dtype", "stored", "expected"),
    [
        (workers("cuda:0", True, True), "auto", F32, (BF16, F16)),
        (workers("npu:0", True), "float32", BF16, (F32, F32)),
        (workers("cuda:0", True, False), "auto", BF16, (F32, F16)),  # the weakest card decides
        (workers("cpu", True), "auto", BF16, (BF16, F32)),
        (workers("cpu", True), "auto", F16, (F32, F32)),
    ],
)
def test_precision_suits_the_devices(pool, dtype, stored, expected):
    assert (
        ExecutionConfig(dtype=dtype).precision(pool, stored),
        ExecutionConfig(dtype=dtype).decoder_precision(pool),
    ) == expected


def test_bfloat16_by_name_is_refused_on_a_card_without_it():
    with pytest.raises(H3Error, match="has no bfloat16"):
        ExecutionConfig(dtype="bfloat16").precision(workers("cuda:0", False), BF16)
