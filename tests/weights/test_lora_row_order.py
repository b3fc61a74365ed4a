"""The order of a LoRA's q, k and v rows, as its trained values show it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from safetensors.torch import save_file

from h3_core.checkpoint import demo
from h3_core.weights.lora.adapter import LoraAddress, open_adapter

LAYERS, HEADS, HEAD, WIDTH, RANK = 4, 56, 16, 32, 8
DIT = replace(demo.DIT, heads=HEADS)
SHAPES = {f"blocks.{index}.attn.qkv_proj.weight": (3 * HEADS * HEAD, WIDTH) for index in range(LAYERS)}
DIFFSYNTH, COMFYUI = "{}.lora_A.default.weight", "diffusion_model.{}.lora_A.weight"
STALE = {"qkv_layout": "grouped"}


@pytest.fixture(scope="module")
def trained():
    """The stacked factors of LoRAs that were really trained, each on an attention layer with H3's norms of q and k."""
    generator = torch.Generator().manual_seed(0)

    def randn(*size):
        return torch.randn(LAYERS, *size, generator=generator)

    def attend(x, weight):
        q, k, v = rearrange(x @ weight.mT, "layer token (part head d) -> part layer head token d", part=3, head=HEADS)
        return F.scaled_dot_product_attention(F.rms_norm(q, [HEAD]), F.rms_norm(k, [HEAD]), v)

    weight = randn(3 * HEADS * HEAD, WIDTH) / WIDTH**0.5
    wanted = weight + 0.3 * randn(*weight.shape[1:]) / WIDTH**0.5
    down, up = (randn(RANK, WIDTH) / WIDTH**0.5).requires_grad_(), torch.zeros(LAYERS, len(weight[0]), RANK)
    optimiser = torch.optim.AdamW([down, up.requires_grad_()], 1e-3)
    with torch.enable_grad():
        for _ in range(60):
            x = randn(24, WIDTH) + 1
            optimiser.zero_grad()
            F.mse_loss(attend(x, weight + up @ down), attend(x, wanted)).backward()
            optimiser.step()
    return down.detach(), up.detach()


def read(path, factors, order, keys, metadata=None):
    """Save the factors in that order. Returns the order in which they are read, and the warnings about it."""
    downs, ups = factors
    if order == "interleaved":
        ups = rearrange(ups, "layer (part head d) rank -> layer (head part d) rank", part=3, head=HEADS)
    tensors = {}
    for index, (down, up) in enumerate(zip(downs, ups, strict=True)):
        name = keys.format(f"blocks.{index}.attn.qkv_proj")
        tensors |= {name: down.clone(), name.replace("_A", "_B"): up.to(torch.bfloat16)}
    save_file(tensors, path, metadata)
    adapter = open_adapter(path, LoraAddress(str(path), 1.0, None, "fl2va"), DIT, SHAPES)
    [found] = {change.order.value for changes in adapter.changes.values() for change in changes}
    return found, " ".join(guess for guess in adapter.guesses if "qkv_layout" in guess)


@pytest.mark.parametrize("order", ["stacked", "interleaved"])
@pytest.mark.parametrize(("keys", "metadata"), [(DIFFSYNTH, None), (DIFFSYNTH, STALE), (COMFYUI, STALE)])
def test_a_file_that_claims_to_be_interleaved_is_read_as_it_was_trained(trained, tmp_path, order, keys, metadata):
    found, warning = read(tmp_path / "a.safetensors", trained, order, keys, metadata)
    assert found == order and bool(warning) == (order == "stacked" or keys == COMFYUI)


@pytest.mark.parametrize("order", ["stacked", "interleaved"])
@pytest.mark.parametrize(
    "kept",
    [torch.arange(RANK) > 0, (torch.arange(3 * HEADS * HEAD) // (HEADS * HEAD))[:, None] == torch.arange(RANK) % 3],
    ids=["a rank of zeros", "block diagonal"],
)
def test_zeros_do_not_hide_the_order(trained, tmp_path, order, kept):
    assert read(tmp_path / "a.safetensors", (trained[0], trained[1] * kept), order, DIFFSYNTH, STALE)[0] == order


def test_a_file_that_claims_nothing_is_read_as_comfyui_does_with_a_warning_if_that_looks_wrong(trained, tmp_path):
    assert read(tmp_path / "a.safetensors", trained, "stacked", COMFYUI) == ("stacked", "")
    order, warning = read(tmp_path / "b.safetensors", trained, "interleaved", COMFYUI)
    assert order == "stacked" and "set its qkv_layout to interleaved" in warning


def uneven_heads(ups):
    """Random rows of an interleaved file, in which whole heads differ in size but q, k and v do not."""
    return torch.randn_like(ups) * torch.randn(LAYERS, HEADS, RANK).exp().repeat_interleave(3 * HEAD, dim=1)


@pytest.mark.parametrize("make", [torch.randn_like, torch.zeros_like, torch.ones_like, uneven_heads, lambda x: x[:2]])
def test_values_that_show_no_order_leave_it_a_guess(trained, tmp_path, make):
    torch.manual_seed(0)
    ups = make(trained[1])
    order, warning = read(tmp_path / "a.safetensors", (trained[0][: len(ups)], ups), "stacked", DIFFSYNTH)
    assert order == "interleaved" and "set its qkv_layout to stacked" in warning
