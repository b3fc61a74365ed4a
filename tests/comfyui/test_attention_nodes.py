"""Model Attention Backend and Model Sparse Attention on our MODEL.

H3 Sparse Attention is the yardstick for the sparse methods; attention/test_sparse_runs.py ties it to comfy-kitchen.
"""

import pytest
from safetensors.torch import load_file

from support import difference

V2 = "fastvideo_fasth3_8step_v2_pruned_int8_convrot.safetensors"
EVERYWHERE = {"start_percent": 0, "end_percent": 1, "dense_blocks": "", "min_tokens": 0, "extra_tokens": 0}
VSA = {"selection": "vsa", "selection.keep_percent": 20}
SOL = {"selection": "sol-attn", "selection.tau": 0.5}


@pytest.fixture
def plain(single_files):
    return single_files["model"].name


def loader(graphs, name, **settings):
    return graphs.H3PoolUNETLoader(unet_name=name, weight_dtype="default", devices="cpu,cpu", **settings)


def sparse(graphs, model, **settings):
    return graphs.BlockSparseAttention(
        model=model, **EVERYWHERE | {"sink_conditioning": "exact_kv_and_rows"} | settings
    )


def sampled(graphs, model, sigmas="0.99, 0.95, 0.5, 0"):
    """A clip of enough tiles for a choice among them."""
    latent = graphs.EmptyMiniMaxH3LatentAV(width=288, height=288, length=22)
    return graphs.custom(model, graphs.ManualSigmas(sigmas=sigmas), conditioning=graphs.text(0, 70), latent=latent)


def shifted(graphs, model):
    return graphs.MiniMaxH3SigmaShift(model=model, shift_video=10, shift_audio=3)


@pytest.mark.parametrize(
    ("stock", "ours"),
    [
        (SOL | {"start_percent": 0.2, "end_percent": 0.8}, {"method": "sol", "tau": 0.5, "start": 0.2, "end": 0.8}),
        (
            {"selection": "sla", "selection.keep_percent": 25, "sink_conditioning": "off", "dense_blocks": "1, 49"},
            {"method": "sla", "keep": 0.25, "sinks": "off", "dense_blocks": "1"},
        ),
        (VSA, {"method": "vsa", "keep": 0.2}),
    ],
    ids=["sol-attn", "sla", "vsa"],
)
def test_the_sparse_nodes_settings_reach_the_workers(graphs, plain, stock, ours):
    h3 = graphs.H3PoolSparse(h3=graphs.h3(), **{"start": 0, "min_tokens": 0, "extra_tokens": 0} | ours)
    models = sparse(graphs, loader(graphs, plain), **stock), graphs.H3PoolModel(h3=h3), loader(graphs, plain)
    by_stock_node, by_ours, dense = graphs.values(*(sampled(graphs, model) for model in models))
    assert difference(by_stock_node, by_ours) == 0 and difference(by_stock_node, dense) > 0.01


def test_attention_stays_dense_wherever_comfyuis_would(graphs, plain):
    """A start of 0.2 is at sigma 0.97959184, which lies between these two neighbours in float32."""
    model = loader(graphs, plain)
    from_a_fifth = sparse(graphs, model, **SOL, start_percent=0.2)
    before, after = "0.9795919, 0", "0.9795918, 0"
    never = sparse(graphs, model, **SOL, start_percent=0.6, end_percent=0.4)
    too_short = sparse(graphs, model, **SOL, min_tokens=12288)
    dense, *others = graphs.values(*(sampled(graphs, own, before) for own in (model, from_a_fifth, never, too_short)))
    assert max(difference(dense, other) for other in others) == 0
    assert difference(dense, *graphs.values(sampled(graphs, from_a_fifth, after))) > 0.01


def test_on_a_fasth3_file_the_sparse_node_wins_and_says_so(graphs, plain):
    """The two files differ only in FastH3's gates, which sol-attn and a dense step do not use."""
    v2, base = loader(graphs, V2), shifted(graphs, loader(graphs, plain))
    with_gates = graphs.H3PoolSparse(h3=graphs.h3(model=V2), method="vsa", keep=0.2, start=0, min_tokens=0)
    pairs = [
        (sparse(graphs, v2, **SOL), sparse(graphs, base, **SOL)),
        (sparse(graphs, v2, **VSA, start_percent=1), base),
        (sparse(graphs, v2, **VSA), graphs.H3PoolModel(h3=with_gates)),
    ]
    *values, as_trained = graphs.values(*(sampled(graphs, own) for pair in [*pairs, [v2]] for own in pair))
    assert difference(tuple(values[::2]), tuple(values[1::2])) < 1e-5 and difference(values[-1], as_trained) > 0.01
    assert "keeping 20% in tiles of 64. Bypass that node" in graphs.job.warnings
    assert "sparse as trained, keeping 20%" in graphs.job.texts[v2[0]]
    assert "Choose 8 steps and the simple scheduler" in graphs.job.warnings


def test_a_gated_file_of_unknown_name_runs_as_its_graph_says(comfy, graphs):
    tensors = load_file(comfy.base / "models" / "diffusion_models" / V2)
    name = comfy.add_model("diffusion_models", "minimax_h3_fl2va_vsa_datafree.safetensors", tensors)
    unknown, native = loader(graphs, name), graphs.UNETLoader(unet_name=name, weight_dtype="default")
    assert difference(*graphs.values(sampled(graphs, unknown), sampled(graphs, native))) < 1e-4
    assert "Add Model Sparse Attention with the method vsa" in graphs.job.warnings
    models = shifted(graphs, unknown), loader(graphs, V2)
    assert difference(*graphs.values(*(sampled(graphs, sparse(graphs, own, **VSA)) for own in models))) == 0


def test_the_backend_node_falls_back_as_in_comfyui_and_combines_with_the_sparse_node_in_either_order(graphs, plain):
    def backend(model):
        return graphs.TestAttentionBackend(model=model, attention="comfy kitchen attention")

    model = loader(graphs, plain)
    alone = sparse(graphs, model, **SOL)
    [expected] = graphs.values(sampled(graphs, alone))
    for both in (backend(alone), sparse(graphs, backend(model), **SOL)):
        assert difference(expected, *graphs.values(sampled(graphs, both))) == 0
        assert "falls back to PyTorch's attention" in graphs.job.warnings and "cpu" in graphs.job.warnings.lower()


def test_the_backend_node_wins_over_the_loader_and_says_so(graphs, plain):
    model = graphs.ModelAttentionBackend(model=loader(graphs, plain, attention="fast"), attention="pytorch attention")
    graphs.values(sampled(graphs, model, "1, 0"))
    assert "chooses the kernel sdpa, in place of the loader's attention=fast" in graphs.job.warnings


def test_attention_that_cannot_be_honoured_is_refused_by_name(graphs, plain):
    model = loader(graphs, plain)
    ours_too = graphs.H3PoolModel(h3=graphs.H3PoolSparse(h3=graphs.h3(), method="sol"))
    refused = {
        "attention_of_another_pack": graphs.TestAttentionBackend(model=model, attention="another"),
        "a second Model Sparse Attention": sparse(graphs, sparse(graphs, model, **SOL), **VSA),
        "and H3 Sparse Attention both": sparse(graphs, ours_too, **SOL),
        "Model Sparse Attention needs sparse attention": sparse(graphs, loader(graphs, plain, ring=2), **SOL),
    }
    for named, patched in refused.items():
        assert named in graphs.error(sampled(graphs, patched))
