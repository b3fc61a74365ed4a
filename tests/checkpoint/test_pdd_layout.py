"""Single files with PDD heads and no contract."""

import json

import pytest

from h3_core.checkpoint.checkpoint import open_checkpoint
from support import fasth3


def write(pipeline, folder, count, offsets, metadata):
    """The heads differ from each other by a hundredth, as tuned copies of one layer do."""
    state = pipeline.transformer.state_dict()
    heads = {name: state[name] + x[:count] / 100 for name, x in fasth3.invent(pipeline.transformer)[1].items()}
    metadata |= {"config": json.dumps({"transformer": {"pdd_steps": count}})}
    return fasth3.single_file(folder / "pdd.safetensors", pipeline.transformer, fasth3.stored(heads, offsets), metadata)


@pytest.mark.parametrize(("count", "edges"), [(4, (0, 1, 2, 3, 4)), (16, (0, 2, 4, 6, 8, 10, 12, 14, 16))])
def test_a_file_may_have_any_number_of_heads(pipeline, tmp_path, count, edges):
    checkpoint = open_checkpoint(write(pipeline, tmp_path, count, True, {}), {})
    assert checkpoint.recipe.heads.edges == edges and checkpoint.recipe.heads.offsets
    [notice] = checkpoint.notices
    assert f"has {count} PDD heads" in notice


@pytest.mark.parametrize(
    ("offsets", "metadata", "advice"),
    [
        (True, {}, []),
        (True, {"pdd_head_storage": "head0-absolute;others-offset"}, []),
        (False, {"pdd_head_storage": "absolute"}, []),
        (False, {"pdd_head_storage": fasth3.OFFSET}, ["absolute."]),
        (True, {"pdd_head_storage": "absolute"}, ["offset."]),
    ],
)
def test_a_layout_that_the_values_contradict_is_pointed_out(pipeline, tmp_path, offsets, metadata, advice):
    checkpoint = open_checkpoint(write(pipeline, tmp_path, 32, offsets, metadata), {})
    assert [notice.partition("set head_layout to ")[2] for notice in checkpoint.notices] == advice
