import runpy

from support import ROOT

negative_nodes = runpy.run_path(str(ROOT / "docs" / "queue_workflow.py"))["negative_nodes"]


def graph(**nodes):
    return {name: {"inputs": inputs} for name, inputs in nodes.items()}


def test_a_negative_prompt_is_found_through_other_nodes_even_if_its_latent_is_used():
    workflow = graph(
        good={"prompt": "Cats", "h3": ["load", 0]},
        bad={"prompt": "Dogs", "h3": ["load", 0]},
        load={},
        guide={"positive": ["bad", 0]},
        sampler={"model": ["load", 0], "positive": ["good", 0], "negative": ["guide", 0], "latent_image": ["bad", 1]},
    )
    assert negative_nodes(workflow) == {"bad", "guide"}


def test_a_prompt_that_is_zeroed_to_make_the_negative_is_still_the_prompt():
    workflow = graph(
        text={"prompt": "Cats"},
        zero={"conditioning": ["text", 0]},
        sampler={"positive": ["text", 0], "negative": ["zero", 0]},
    )
    assert negative_nodes(workflow) == {"zero"}
