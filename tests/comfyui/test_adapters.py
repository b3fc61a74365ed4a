"""LoKr, LoHa and DoRA files through the stock loader and through H3 LoRA, against ComfyUI's own transformer."""

from safetensors.torch import load_file

from support import difference, lycoris

# The two of equal strength would share a file, if a DoRA did not stand between them.
STACK = [
    ("factored LoKr", "qkv|out", 0.5),
    ("DoRA", "qkv|fc1|fc2", 0.8),
    ("LoHa", "fc2|adaln", 0.5),
    ("DoKr by columns", "out", 1.0),
]


def test_a_stack_of_every_kind_gives_comfyuis_latents_by_either_route(comfy, graphs, single_files):
    weights = load_file(single_files["model"])
    (native, stock), h3 = graphs.models(), graphs.h3()
    unchanged = native
    for seed, (kind, layers, strength) in enumerate(STACK):
        pattern = "|".join(lycoris.LAYERS[layer] for layer in layers.split("|"))
        name = comfy.add_lora(f"{kind}.safetensors", lycoris.only(lycoris.invent(weights, kind, seed), pattern))
        native, stock = (
            graphs.LoraLoaderModelOnly(model=model, lora_name=name, strength_model=strength)
            for model in (native, stock)
        )
        h3 = graphs.H3PoolLora(h3=h3, path=name, strength=strength)
    models = unchanged, native, stock, graphs.H3PoolModel(h3=h3)
    base, expected, *ours = graphs.values(*(graphs.custom(model, graphs.simple(model, 2)) for model in models))
    assert difference(tuple(ours), (expected, expected)) < 1e-3 and difference(expected, base) > 0.1
