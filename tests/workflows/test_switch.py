"""Which loaders are switched, and that nothing else changes."""

import copy
import json
import re

import pytest

from h3_core.errors import H3Error
from h3_core.workflows.switch import switch_loaders
from support import official

# The loaders' IDs, as ComfyUI shows them on each template.
IN_SUBGRAPH = {"105:6", "105:13", "105:11", "105:24"}
AT_TOP = {"127", "128", "119", "120"}
H3_LOADERS = dict.fromkeys(official.NAMES, IN_SUBGRAPH) | {
    "video_minimax_h3_t2v": {f"140:{node}" for node in AT_TOP},
    "video_minimax_h3_r2v": AT_TOP,
    "video_minimax_h3_multiframe_reference": AT_TOP,
    "video_minimax_h3_fun_controlnet_union": AT_TOP,  # and not 700:677, which loads a detector of people
    "video_fasth3_ominiref_r2v": AT_TOP,
    "image_minimax_h3_t2i": {"58:6", "58:13", "58:11"},
}
T2V = "video_minimax_h3_t2v"


def ids(entries):
    return {entry.node for entry in entries}


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def subgraph_node(workflow):
    [subgraph] = workflow["definitions"]["subgraphs"]
    return next(node for node in workflow["nodes"] if node["type"] == subgraph["id"])


def inner_node(workflow, node_id):
    return next(node for node in workflow["definitions"]["subgraphs"][0]["nodes"] if node["id"] == node_id)


@pytest.mark.parametrize("form", [official.ui, official.api])
@pytest.mark.parametrize("name", official.NAMES)
def test_an_official_template_changes_only_its_h3_loaders_types_and_switching_back_restores_it(name, form):
    original = form(name)
    result = switch_loaders(original)
    assert ids(result.switched) == H3_LOADERS[name] and not result.left
    text = json.dumps(result.workflow)
    assert len(re.findall(r'type": "H3Pool(UNET|CLIP|VAE)Loader"', text)) == len(H3_LOADERS[name])
    assert text.replace("H3Pool", "") == json.dumps(form(name)) == json.dumps(original)
    again = switch_loaders(result.workflow)
    assert (again.workflow, again.already) == (result.workflow, len(H3_LOADERS[name]))
    assert json.dumps(switch_loaders(result.workflow, back=True).workflow) == json.dumps(original)


@pytest.mark.parametrize("form", [official.ui, official.api])
@pytest.mark.parametrize("name", official.NAMES)
def test_files_with_other_names_are_recognised_by_their_wiring(name, form):
    renamed = re.sub(r'(?<=")[\w.-]+\.safetensors', "my_merge.safetensors", json.dumps(form(name)))
    expected = set() if name == "image_minimax_h3_t2i" else H3_LOADERS[name]  # that one has no node of H3's
    assert ids(switch_loaders(json.loads(renamed)).switched) == expected


@pytest.mark.parametrize("named", ["58:6", "58:13"])
def test_one_name_is_enough_for_a_graph_of_general_nodes(named):
    graph = official.api("image_minimax_h3_t2i")
    for node_id, name in (("58:6", "unet_name"), ("58:13", "clip_name"), ("58:11", "vae_name")):
        if node_id != named:
            graph[node_id]["inputs"][name] = "renamed.safetensors"
    assert ids(switch_loaders(graph).switched) == {"58:6", "58:13", "58:11"}


def test_no_template_of_another_model_is_touched():
    """MiniMax Music is among them, whose text encoder has the same type as H3's."""
    names = [path.name.removesuffix(".json") for path in official.folder().iterdir() if path.name.endswith(".json")]
    workflows = {name: official.ui(name) for name in names if name not in official.NAMES}
    workflows = {name: workflow for name, workflow in workflows.items() if "nodes" in workflow}
    assert len(workflows) > 500 and "audio_minimax_music_3" in workflows
    results = {name: switch_loaders(workflow) for name, workflow in workflows.items()}
    assert not {
        name: result.switched + result.left for name, result in results.items() if result.switched + result.left
    }


def test_a_second_model_that_refines_h3s_frames_keeps_its_loaders():
    graph = official.api("video_minimax_h3_r2v") | {
        "1": node("UNETLoader", unet_name="wan2.2_h3ntai.safetensors", weight_dtype="default"),
        "2": node("CLIPLoader", clip_name="umt5.safetensors", type="wan"),
        "3": node("VAELoader", vae_name="wan_vae.safetensors"),
        "4": node("CLIPTextEncode", clip=["2", 0], text="sharp"),
        "5": node("VAEEncode", pixels=["122", 0], vae=["3", 0]),
        "6": node("KSampler", model=["1", 0], positive=["4", 0], negative=["4", 0], latent_image=["5", 0]),
        "7": node("VAEDecode", samples=["6", 0], vae=["3", 0]),
    }
    result = switch_loaders({"prompt": graph, "client_id": "a request's body"})
    assert ids(result.switched) == AT_TOP and not result.left
    assert result.workflow["client_id"] == "a request's body"


def test_wiring_is_followed_through_reroutes_and_through_set_and_get_nodes():
    def ui_node(node_id, kind, inputs, *values):
        slots = [{"name": name, "link": link} for name, link in inputs.items()]
        return {"id": node_id, "type": kind, "inputs": slots, "widgets_values": list(values)}

    nodes = [
        ui_node(1, "VAELoader", {}, "mine.safetensors"),
        ui_node(2, "SetNode", {"VAE": 1}, "video vae"),
        ui_node(3, "GetNode", {}, "video vae"),
        ui_node(4, "Reroute", {"": 2}),
        ui_node(5, "MiniMaxH3ImageToVideo", {"vae": 3}),
        ui_node(6, "VAELoader", {}, "other.safetensors"),
        ui_node(7, "SetNode", {"VAE": 4}, "other vae"),
        ui_node(8, "PrimitiveNode", {}, "H3\\model.safetensors"),
        ui_node(9, "UNETLoader", {"unet_name": 5}, "stale.safetensors", "default"),
    ]
    links = [[1, 1, 0, 2, 0], [2, 3, 0, 4, 0], [3, 4, 0, 5, 0], [4, 6, 0, 7, 0], [5, 8, 0, 9, 0], None]
    assert ids(switch_loaders({"nodes": nodes, "links": links}).switched) == {"1", "9"}


@pytest.mark.parametrize("older_front_end", [False, True])
def test_a_promoted_widget_overrides_the_value_inside_the_subgraph(older_front_end):
    workflow = official.ui(T2V)
    host = subgraph_node(workflow)
    host["widgets_values"][7] = "taeh3.safetensors"
    if older_front_end:
        host["properties"]["proxyWidgets"] = [["129", "noise_seed"], ["-1", "vae_name"]]
        host["widgets_values"] = [None, "taeh3.safetensors"]
    result = switch_loaders(workflow)
    assert [(entry.node, entry.file) for entry in result.left] == [("140:119", "taeh3.safetensors")]
    assert ids(result.switched) == {"140:120", "140:127", "140:128"}


@pytest.mark.parametrize("number", [float, str])
def test_ids_and_slots_may_be_spelt_in_any_way_that_the_browser_reads(number):
    workflow = json.loads(json.dumps(official.ui(T2V)), parse_int=number)
    switched = switch_loaders(workflow).switched
    assert ids(switched) == H3_LOADERS[T2V] and all("minimax_h3" in entry.file for entry in switched)


def test_a_loader_stays_if_another_use_of_its_subgraph_needs_it():
    workflow = official.ui(T2V)
    second = copy.deepcopy(subgraph_node(workflow)) | {"id": 200}
    second["widgets_values"][7] = "Sol-H3-VAE.safetensors"
    workflow["nodes"].append(second)
    result = switch_loaders(workflow)
    assert ids(result.left) == {"140:119", "200:119"} and "200:119" in result.left[0].remark
    assert inner_node(result.workflow, 119)["type"] == "VAELoader"
    assert inner_node(result.workflow, 120)["type"] == "H3PoolVAELoader"


def test_a_subgraph_inside_a_subgraph_is_switched():
    workflow = official.ui(T2V)
    outer = {"id": "outer", "inputs": [], "nodes": [subgraph_node(workflow)], "definitions": workflow["definitions"]}
    nested = {"nodes": [{"id": 1, "type": "outer"}], "definitions": {"subgraphs": [outer]}}
    assert ids(switch_loaders(nested).switched) == {f"1:{node_id}" for node_id in H3_LOADERS[T2V]}
    outer["nodes"].append({"id": 2, "type": "outer"})
    with pytest.raises(H3Error, match="1:2 contains itself"):
        switch_loaders(nested)


@pytest.mark.parametrize(
    ("loader", "back", "reason"),
    [
        (node("UNETLoader", unet_name="minimax_h3_image_bf16.safetensors"), False, "separate model"),
        (node("VAELoader", vae_name="h3_lightvae.safetensors"), False, "third party"),
        (node("CLIPLoader", clip_name="qwen_minimax_h3.safetensors", type="wan"), False, "type is not minimax"),
        (node("UnetLoaderGGUF", unet_name="minimax_h3_fl2va_pruned-Q4_K.gguf"), False, "by hand"),
        (node("H3PoolVAELoader", vae_name="demo_audio"), True, "Choose a safetensors file"),
        (node("H3PoolCLIPLoader", clip_name="qwen-Q4_K.gguf"), True, "Choose a safetensors file"),
        (node("H3PoolUNETLoader", unet_name="MiniMax-H3/"), True, "Choose a safetensors file"),
        (node("H3PoolVAELoader", vae_name="checkpoints/all_in_one.safetensors"), True, "Choose a safetensors file"),
        (node("H3PoolUNETLoader", unet_name="a.safetensors", devices=["2", 0]), True, "no input devices"),
    ],
)
def test_a_loader_that_would_stop_working_is_left_with_the_reason(loader, back, reason):
    result = switch_loaders({"1": loader}, back)
    assert result.workflow == {"1": loader} and not result.switched
    [entry] = result.left
    assert reason in entry.remark


@pytest.mark.parametrize("form", [official.ui, official.api])
def test_switching_back_drops_the_pools_settings_and_names_those_that_were_set(form):
    workflow = switch_loaders(form(T2V)).workflow
    settings = {"devices": "cuda:1,cuda:2", "attention": "auto", "ulysses": 0}
    if form is official.api:
        workflow["140:127"]["inputs"] |= settings
    else:
        loader = inner_node(workflow, 127)
        loader["widgets_values"] += settings.values()
        loader["widgets_values_named"] |= settings
        loader["inputs"].append({"name": "devices", "widget": {"name": "devices"}, "link": None})
    result = switch_loaders(workflow, back=True)
    assert result.workflow == form(T2V)
    assert [entry.remark for entry in result.switched if entry.remark] == [
        "It lost the pool's settings: devices=cuda:1,cuda:2."
    ]
