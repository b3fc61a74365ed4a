"""Attention as its definition, in float64."""

import torch


def attention(q, k, v, scale=None):
    """[S, H, D] each -> out [S, H, D] and log-sum-exp [S, H], in float32."""
    scores = torch.einsum("qhd,khd->qhk", q.double(), k.double()) * (scale or q.shape[-1] ** -0.5)
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1), v.double()).float(), scores.logsumexp(-1).float()


def relative_error(ours, exact):
    return float((ours.float() - exact).norm() / exact.norm())
