"""Ascend's flash attention, which comes with torch_npu."""

import importlib

from torch import Tensor

from ...runtime.devices import Vendor
from ..kernel import Attend, Kernel


def _load() -> Attend:
    operator = importlib.import_module("torch_npu").npu_fused_infer_attention_score

    def attend(q: Tensor, k: Tensor, v: Tensor, want_lse: bool) -> tuple[Tensor, Tensor | None]:
        tokens, heads, head_dim = q.shape
        out, lse = operator(
            q.contiguous(),
            k.contiguous(),
            v.contiguous(),
            num_heads=heads,
            num_key_value_heads=heads,
            scale=head_dim**-0.5,
            input_layout="TND",
            actual_seq_lengths=[tokens],  # where each sequence ends; ours is the only one
            actual_seq_lengths_kv=[len(k)],
            softmax_lse_flag=want_lse,
        )
        return out, lse[..., 0] if want_lse else None

    return attend


FUSED = Kernel("fa", "Ascend fused attention", _load, vendors=(Vendor.ASCEND,), package="torch_npu")
