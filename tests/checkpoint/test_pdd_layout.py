"""Single files with PDD heads and no contract."""

import json

import pytest

from h3_core import H3Error
from h3_core.checkpoint.checkpoint import open_checkpoint
from support import difference, fasth3, runs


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


def test_such_a_file_takes_the_steps_or_sigmas_that_it_is_given(pools, pipeline, tmp_path):
    """Four steps of a file with 4 heads use one head each. So do those of a file that has each of them four times."""
    heads = {name: x[:4] for name, x in fasth3.invent(pipeline.transformer)[1].items()}
    models = []
    for repeats in (1, 4):
        stored = fasth3.stored({name: x.repeat_interleave(repeats, 0) for name, x in heads.items()}, offsets=True)
        path = fasth3.single_file(tmp_path / f"{repeats}.safetensors", pipeline.transformer, stored)
        models.append(runs.on(pools(1), open_checkpoint(path, {})))
    four, sixteen = models
    assert difference(runs.sample(four, steps=None)[0], runs.sample(sixteen, steps=4)[0]) < 1e-4
    sigmas = [12 * base / (1 + 11 * base) for base in (0.75, 0.25, 0)]
    sampling = runs.settled(sixteen, sigmas=sigmas, external_sampler=True)
    assert (sampling.recipe.heads.edges, sampling.schedule.first) == ((0, 4, 12, 16), 1)
    with pytest.raises(H3Error, match="from 1 to 16"):
        runs.settled(sixteen, steps=20)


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
