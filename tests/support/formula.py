"""Attention as its definition, in float64."""

import torch


def attention(q, k, v, scale=None):
    """[S, H, D] each -> out [S, H, D] and log-sum-exp [S, H], in float32."""
    scores = torch.einsum("qhd,khd->qhk", q.double(), k.double()) * (scale or q.shape[-1] ** -0.5)
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1), v.double()).float(), scores.logsumexp(-1).float()


def relative_error(ours, exact):
    return float((ours.float() - exact).norm() / exact.norm())


def check_operations(ops, dtype, tolerance, device="cpu"):
    """The work between a block's products against its formulas, at H3's widths and on strided views."""
    from h3_core.ops.adaln_index import AdaLNIndex, AdaLNRun
    from h3_core.ops.rope import RoPE

    generator = torch.Generator().manual_seed(0)

    def random(*size):
        return torch.randn(size, generator=generator).to(device, dtype)

    def normed(x, weight):
        return x.double() / (x.double().square().mean(-1, keepdim=True) + 0.3).sqrt() * weight

    def close(ours, exact):
        assert ours.dtype == dtype and relative_error(ours.cpu(), exact.cpu()) < tolerance

    x, h, weight, table = random(6, 5376), random(6, 5376), random(5376), random(5, 2, 3, 2, 3, 5376)[:, 1, :, 0]
    levels, modalities = [3, 3, 0, 4, 1, 4], [1, 1, 2, 0, 0, 0]
    runs = [
        AdaLNRun(slice(0, 2), 3, 1),
        AdaLNRun(slice(2, 3), 0, 2),
        AdaLNRun(slice(3, 6), torch.tensor(levels[3:]), 0),
    ]
    adaln_index, (shift, scale, gate) = AdaLNIndex.of(runs, x.device), table[levels, modalities].double().unbind(1)
    close(ops.rms_modulate(x, weight, 0.3, table, adaln_index), normed(x, weight) * scale + shift)
    close(ops.gated_add_(changed := x.clone(), h, table, adaln_index), x + gate * h)
    close(changed, x + gate * h)
    close(ops.swiglu(torch.cat((x, h), dim=1)), x / (1 + (-x.double()).exp()) * h)

    packed, weights, positions = random(4, 11, 3, 128), random(2, 128), 9 * torch.rand(6, 3, generator=generator)
    before, frequencies = packed.clone(), 0.8 ** torch.arange(16)
    rope = RoPE.of(positions, frequencies, x.device, dtype)
    ops.rms_rope_(packed[:, :, 0], packed[:, :, 1], *weights, 0.3, rope[2:])
    turn = torch.exp(1j * (positions[2:, :, None] * frequencies).flatten(1).double())[:, None]
    for part in range(2):
        own = normed(before[:, :, part], weights[part]).cpu()
        turned = torch.complex(own[..., :48], own[..., 48:96]) * turn
        close(packed[:, :, part], torch.cat((turned.real, turned.imag, own[..., 96:]), dim=-1))
    assert packed[:, :, 2].equal(before[:, :, 2])
