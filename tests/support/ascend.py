"""A strict stand-in for torch_npu and the three Laser packages. No NPU has run this project.

It enforces the calling rules that the vendors document, and computes on the CPU in the precision their kernels use.
"""

import math
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

from .formula import attention

LASER_SCHEMA = (
    "la(Tensor query, Tensor key, Tensor value, Tensor? atten_mask=None, Tensor? alibi_mask=None, "
    'Tensor? drop_mask=None, float scale_value=1.0, int head_num=2, str input_layout="BNSD", float keep_prob=1.0, '
    "int pre_tokens=2147483647, int next_tokens=1, bool is_highPrecision=True) -> (Tensor, Tensor)"
)
FUSED_SCHEMA = (
    "npu_fused_infer_attention_score(Tensor query, Tensor key, Tensor value, *, SymInt[]? actual_seq_lengths=None, "
    'SymInt[]? actual_seq_lengths_kv=None, int num_heads=1, float scale=1.0, str input_layout="BSH", '
    "int num_key_value_heads=0, bool softmax_lse_flag=False) -> (Tensor, Tensor)"
)
DYNAMIC_QUANT_SCHEMA = "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None) -> (Tensor, Tensor)"
QUANT_MATMUL_SCHEMA = (
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None, "
    "Tensor? bias=None, ScalarType? output_dtype=None) -> Tensor"
)
PROVIDERS = {"sgl_kernel_npu": "npu", "attentions": "attentions", "mindiesd": "mindiesd"}  # package: operator namespace
laser_calls = []
rainfusion_calls = []


def laser(
    query,
    key,
    value,
    atten_mask=None,
    alibi_mask=None,
    drop_mask=None,
    scale_value=1.0,
    head_num=2,
    input_layout="BNSD",
    keep_prob=1.0,
    pre_tokens=2**31 - 1,
    next_tokens=1,
    is_highPrecision=True,
):
    batch, heads, rows, head_dim = query.shape
    assert all(x.dtype == torch.float16 and x.is_contiguous() and x.shape == query.shape for x in (query, key, value))
    assert (input_layout, head_num, head_dim, keep_prob) == ("BNSD", heads, 128, 1.0)
    assert rows % 256 == 0 and rows >= 2048 and atten_mask is alibi_mask is drop_mask is None
    assert 0 < pre_tokens < 256 or pre_tokens == 2**31 - 1
    real = rows - pre_tokens if pre_tokens < 256 else rows
    assert not key[:, :, real:].any() and not value[:, :, real:].any(), "padding must be zeros"
    laser_calls.append((rows, real))
    # Products accumulate in float32, but the unscaled scores and the probabilities are stored as float16.
    scores = (query.float() @ key[:, :, :real].float().mT).half()
    weights = (scores.float() * scale_value).softmax(-1).half()
    return torch.full((batch, heads, rows), math.nan), weights.float() @ value[:, :, :real].float()


def fused(
    query,
    key,
    value,
    *,
    actual_seq_lengths=None,
    actual_seq_lengths_kv=None,
    num_heads=1,
    scale=1.0,
    input_layout="BSH",
    num_key_value_heads=0,
    softmax_lse_flag=False,
):
    assert input_layout == "TND" and query.dtype in (torch.float16, torch.bfloat16)
    assert all(x.ndim == 3 and x.is_contiguous() and x.dtype == query.dtype for x in (query, key, value))
    assert num_heads == query.shape[1] and (num_key_value_heads or num_heads) == key.shape[1]
    assert (actual_seq_lengths, actual_seq_lengths_kv) == ([len(query)], [len(key)]), "cumulative ends, with no 0"
    out, lse = attention(query, key, value, scale)
    return out.to(query.dtype), lse[..., None] if softmax_lse_flag else torch.zeros(0)


def dynamic_quant(x, *, smooth_scales=None):
    assert x.dtype in (torch.float16, torch.bfloat16) and x.ndim >= 2 and x.numel() and smooth_scales is None
    scale = x.float().abs().amax(-1) / 127
    return (x.float() / scale[..., None]).nan_to_num().round().to(torch.int8), scale


def quant_matmul(x1, x2, scale, *, offset=None, pertoken_scale=None, bias=None, output_dtype=None):
    """The rows of the vendor's table of types for Atlas A2 and A3 that have a scale for each token."""
    assert x1.dtype == x2.dtype == torch.int8 and x1.ndim == x2.ndim == 2 and x1.numel() and x2.numel()
    assert x1.is_contiguous() and (x2.is_contiguous() or x2.T.is_contiguous())
    assert max(x1.shape[-1], x2.shape[-1]) <= 65535 and offset is None
    assert scale.dtype == torch.float32 and scale.shape in ((1,), (x2.shape[1],))
    assert pertoken_scale.dtype == torch.float32 and pertoken_scale.shape == (len(x1),)
    assert bias is None or (bias.dtype in (torch.bfloat16, torch.float32) and bias.shape == (x2.shape[1],))
    assert output_dtype in (torch.float16, torch.bfloat16)
    y = (x1.int() @ x2.int()) * scale * pertoken_scale[:, None]
    return (y if bias is None else y + bias).to(output_dtype)


def sparse_attention(
    q,
    k,
    v,
    *,
    scale=None,
    head_num=1,
    input_layout="BNSD",
    inner_precise=0,
    sparse_type=None,
    txt_len=0,
    block_size=128,
    latent_shape_q=None,
    latent_shape_k=None,
    sparsity=0.0,
):
    """MindIE-SD's RainFusion. Unlike the real one, it refuses an argument that it does not know."""
    assert (sparse_type, input_layout, block_size, inner_precise) == ("rf_v2", "BSND", 128, 0) and 0 <= sparsity < 1
    assert all(x.shape == q.shape and x.dtype == q.dtype and x.is_contiguous() for x in (q, k, v))
    assert q.dtype in (torch.float16, torch.bfloat16) and (len(q), head_num) == (1, q.shape[2])
    frames, height, width = latent_shape_q
    assert latent_shape_k == latent_shape_q and txt_len + frames * height * width == q.shape[1]
    assert frames > 1 and min(height, width) >= 8, "it cannot reorder a frame that holds no whole patch"
    rainfusion_calls.append({"txt_len": txt_len, "shape": tuple(latent_shape_q), "sparsity": sparsity})

    def place(token):
        """Whole patches of 8 by 8 lead each frame, and everything that is not video follows the last frame."""
        if token < txt_len:
            return (frames,)
        frame, position = divmod(token - txt_len, height * width)
        row, column = divmod(position, width)
        if frame == 0 and (height % 8 or width % 8):
            return (0,)
        if row >= height // 8 * 8 or column >= width // 8 * 8:
            return frame, 1, row < height // 8 * 8
        return frame, 0, row // 8, column // 8

    order = torch.tensor(sorted(range(q.shape[1]), key=place))
    tile_of = order.argsort() // 128
    q_mean, k_mean = (torch.stack([tile.float().mean(0) for tile in x[0, order].split(128)], 1) for x in (q, k))
    scores = q_mean @ k_mean.mT
    kept = scores >= scores.topk(math.ceil(scores.shape[-1] * (1 - sparsity))).values[..., -1:]
    first_frame, prefix = math.ceil(height * width / 128), math.ceil(txt_len / 128)
    for dense in (slice(first_frame), slice(scores.shape[-1] - prefix, None)):
        kept[:, dense] = kept[:, :, dense] = True
    heads_first = [x.transpose(1, 2).float() for x in (q, k, v)]
    out = torch.nn.functional.scaled_dot_product_attention(*heads_first, kept[:, tile_of][:, :, tile_of], scale=scale)
    return out.transpose(1, 2).to(q.dtype)


def module(monkeypatch, name, **members):
    fake = ModuleType(name)
    vars(fake).update(members, __spec__=ModuleSpec(name, None), __path__=[])
    monkeypatch.setitem(sys.modules, name, fake)
    return fake


@contextmanager
def installed(monkeypatch, provider=None):
    """torch_npu's attention and int8 matmul, and one provider of Laser. Calls pass torch's own schema checks."""
    laser_calls.clear()
    rainfusion_calls.clear()
    with torch.library._scoped_library("npu", "FRAGMENT") as npu:
        operators = {FUSED_SCHEMA: fused, DYNAMIC_QUANT_SCHEMA: dynamic_quant, QUANT_MATMUL_SCHEMA: quant_matmul}
        torch_npu = module(monkeypatch, "torch_npu")
        for schema, function in operators.items():
            name = npu.define(schema)
            npu.impl(name, function, "CPU")
            setattr(torch_npu, name, getattr(torch.ops.npu, name))
        if provider is None:
            yield
            return
        with torch.library._scoped_library(PROVIDERS[provider], "FRAGMENT") as library:
            library.define(LASER_SCHEMA)
            library.impl("la", laser, "CPU")
            module(monkeypatch, provider, **({"sparse_attention": sparse_attention} if provider == "mindiesd" else {}))
            if provider == "sgl_kernel_npu":  # its public function takes everything after the value by keyword
                module(
                    monkeypatch,
                    "sgl_kernel_npu.operators.attention",
                    la=lambda q, k, v, **rest: torch.ops.npu.la(q, k, v, **rest),
                )
            yield
