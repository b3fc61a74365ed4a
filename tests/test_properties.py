"""Seeded random input for the arithmetic and the parsers: a right answer or an H3Error, and nothing else."""

import itertools
import json
import math
import os
import random
import socket
from dataclasses import replace

import pytest
import torch
from safetensors import SafetensorError, safe_open

from h3_core import H3Error, Latents, Lora
from h3_core.architecture import Part
from h3_core.checkpoint.contract import METADATA_KEY
from h3_core.checkpoint.fasth3 import read_recipe
from h3_core.checkpoint.loras import open_loras, recipe_of
from h3_core.geometry import ClipShape, resolve_shape
from h3_core.model.conditioning import Conditioning, KeyframeLatent, ReferenceLatent
from h3_core.model.packing import Packing
from h3_core.planner.search import ParallelConfig, layouts
from h3_core.rpc.channel import RECORDS, Channel
from h3_core.sampling.distillation import schedule_for
from h3_core.weights.lora.key_formats import Role, parse_key
from h3_core.weights.safetensors_file import Mapper, read_header
from support import fasth3
from support import layouts as files

ODD = [None, True, False, 0, -1, 1, 7, 2**31, 2**70, 10**400, 0.5, -0.0, 1e308, 5e-324, math.nan, math.inf]
ODD += ["", "x", "1", "16:9", "1:0", "nan:1", "\0", "猫" * 99, [], [0], [[]], [1, "a"], {}, {"a": None}]


@pytest.fixture
def chance(request):
    return random.Random(request.node.name + os.environ.get("H3_TEST_SEED", ""))


def answers(attempt, times):
    """What came of the attempts that were not refused. There must be plenty of both kinds."""
    found = []
    for _ in range(times):
        try:
            found.append(attempt())
        except H3Error:
            continue
    assert 10 < len(found) < times - 10
    return found


def damaged(value, chance):
    """A copy of a JSON tree with one part replaced, removed or added."""
    if not isinstance(value, dict | list) or not value or chance.random() < 0.1:
        return chance.choice(ODD)
    value = value.copy()
    key, how = chance.choice(list(value) if isinstance(value, dict) else range(len(value))), chance.random()
    if how < 0.1:
        del value[key]
    elif how < 0.2 and isinstance(value, dict):
        value[f"{key}_"] = value[key]
    else:
        value[key] = damaged(value[key], chance)
    return value


def test_any_size_lands_on_the_grid_near_what_was_asked(chance):
    def attempt():
        asked = chance.choice(
            [
                {"width": chance.randrange(9000), "height": chance.randrange(3000)},
                {"aspect_ratio": chance.uniform(0.2, 5), "short_edge": chance.randrange(2000)},
            ]
        ) | chance.choice([{"frames": chance.randrange(500)}, {"seconds": chance.uniform(0, 20)}])
        asked |= {chance.choice(names): chance.choice(ODD) for _ in range(chance.randrange(2))}
        return asked, resolve_shape(**asked)

    names = "width", "height", "aspect_ratio", "short_edge", "frames", "seconds"
    for asked, shape in answers(attempt, 3000):
        assert shape.width % 32 == shape.height % 32 == 0 < min(shape.width, shape.height) and shape.frames % 17 == 5
        assert 0 <= shape.frames - (asked.get("frames") or round(24 * (asked.get("seconds") or 5))) < 17
        assert all(abs(vars(shape)[side] - asked[side]) <= 16 for side in ("width", "height") if asked.get(side))
        sizes = (1, 24, *shape.latent_size), (1, 32, 2, shape.audio_frames)
        assert ClipShape.of(Latents(*(torch.empty(size, device="meta") for size in sizes))) == shape


def test_any_shard_plan_gives_every_row_head_and_channel_one_owner(chance):
    def attempt():
        devices, heads = chance.randint(1, 12), chance.choice([1, 3, 8, 56])
        shares = [
            chance.choice([1, 0.1, 3.7, 1e-9, 1e9, *chance.sample(ODD, chance.random() < 0.1)]) for _ in range(devices)
        ]
        degrees = (chance.choice([None] * 6 + [1, 2, 3, chance.choice(ODD)]) for _ in range(3))
        return chance.choice(layouts(devices, heads, ParallelConfig.checked(*degrees, shares))), heads

    for layout, heads in answers(attempt, 600):
        rows, ffn = chance.randint(layout.size, 50_000), chance.choice([14336, 192, 100])
        for group in layout.groups("tensor"):
            assert [head for rank in group for head in layout.heads(rank, heads)] == list(range(heads))
            edges = [layout.ffn(rank, ffn) for rank in group]
            assert [own.start for own in edges] == [0] + [own.stop for own in edges[:-1]] and edges[-1].stop == ffn
        shards = [layout.tokens(group[0], rows) for group in layout.groups("tensor")]
        assert [own.start for own in shards] == [0] + [own.stop for own in shards[:-1]] and shards[-1].stop == rows
        for rank in range(layout.size):
            attended = layout.ulysses_heads(rank, heads)
            assert min(attended) > 0 and sum(attended) == len(layout.heads(rank, heads)) and layout.tokens(rank, rows)


def test_any_mix_of_keyframes_guides_references_and_masks_packs_consistently(chance, checkpoint):
    def maybe(*size):
        return torch.zeros(size) if chance.random() < 0.6 else None

    for _ in range(150):
        shape, text = ClipShape(32 * chance.randint(1, 3), 64, chance.choice([5, 22, 39])), chance.randint(1, 9)
        keyframes = [
            KeyframeLatent(
                chance.randrange(shape.frames),
                maybe(1, 24, chance.choice([1, 2]), 4, shape.width // 16),
                maybe(1, 32, 2, 3),
            )
            for _ in range(chance.randrange(4))
        ]
        cited = [
            ReferenceLatent(maybe(1, 24, chance.choice([1, 7]), 2, 6), maybe(1, 32, 2, 5))
            for _ in range(chance.randrange(4))
        ]
        masks = (maybe(rows) for rows in (shape.video_tokens, shape.audio_tokens))
        masks = (mask if mask is None else mask.uniform_().round(decimals=1) for mask in masks)
        given = Conditioning(
            torch.zeros(text, 48), torch.ones(text).long(), tuple(keyframes), 0.9, 0.8, tuple(cited), *masks
        )
        given.check(checkpoint.dit, shape)
        packing, times = Packing(given, shape), torch.tensor(given.timesteps(0.5, 0.25))
        expected = [torch.full((text,), 0.5)]
        for own, order in itertools.chain(((own, "va") for own in keyframes), ((own, "av") for own in cited)):
            rows = {"v": (own.video, 96, 0.9), "a": (own.audio, 32, 0.8)}
            expected += [
                torch.full((x.numel() // width,), time) for x, width, time in map(rows.get, order) if x is not None
            ]
        expected.append(1 - 0.25 * (torch.ones(shape.audio_tokens) if given.audio_mask is None else given.audio_mask))
        expected.append(
            (1 - 0.5 * (torch.ones(shape.video_tokens) if given.video_mask is None else given.video_mask)).clamp(
                max=0.999
            )
        )
        expected, cut = torch.cat(expected), chance.randrange(len(packing))
        found = torch.full((given.tokens(shape),), math.nan)
        for rows in (range(cut), range(cut, len(packing))):
            for run in packing.runs(rows):
                found[rows.start : rows.stop][run.tokens] = times[run.timestep]
        assert torch.allclose(found, expected) and len(packing.positions) == len(found)


def test_any_header_reads_as_safetensors_reads_it_or_stays_inside_its_file(chance, tmp_path):
    tensors = {"a": torch.randn(3, 5), "b": torch.arange(4), "c": torch.ones(0, 2).half()}
    data = files.save(path := tmp_path / "x.safetensors", tensors, {"k": "v"}).read_bytes()
    length = int.from_bytes(data[:8], "little")

    def attempt():
        text = json.dumps(damaged(json.loads(data[8 : 8 + length]), chance)).encode()
        changed = bytearray(len(text).to_bytes(8, "little") + text + data[8 + length :])
        if chance.random() < 0.4:
            changed = bytearray(data[: chance.choice([len(data), chance.randrange(1, len(data))])])
            changed[chance.randrange(len(changed))] = chance.randrange(256)
        path.write_bytes(changed)
        ours = {name: Mapper().view(own).clone() for name, own in read_header(path).tensors.items()}
        try:
            with safe_open(path, "pt") as file:
                theirs = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except SafetensorError:  # it also refuses gaps, overlaps and odd metadata, which do no harm
            return False
        assert {k: x.numpy().tobytes() for k, x in ours.items()} == {k: x.numpy().tobytes() for k, x in theirs.items()}
        return True

    assert sum(answers(attempt, 1500)) > 50


@pytest.mark.parametrize("kind", ["PDD", "V2", "PREVIEW"])
def test_any_contract_gives_the_falling_schedule_that_it_states(chance, checkpoint, kind):
    dit = checkpoint.components[Part.DIT]
    dit = replace(dit, config=replace(dit.config, has_vsa_gates=True, output_heads=32 if kind == "PDD" else 1))

    def attempt():
        values = damaged(vars(fasth3)[kind], chance)
        recipe = read_recipe(replace(dit, metadata={METADATA_KEY: json.dumps(values)}), (None, None), "auto")
        return values, schedule_for(recipe, [], None, None, None, None)

    for values, schedule in answers(attempt, 1500):
        assert schedule.steps == values["transformer_forwards"] and schedule.sigmas[-1] == 0
        assert schedule.video_shift == values.get("video_scheduler_shift", 12)
        for sigmas in (schedule.sigmas, [schedule.audio_sigma(sigma) for sigma in schedule.sigmas]):
            assert all(1 + 1e-9 >= high > low for high, low in itertools.pairwise(sigmas))


def test_any_spelling_of_a_lora_key_finds_its_layer(chance):
    layers = ["blocks.12.attn.qkv_proj", "token_refiner.blocks.0.mlp.fc2", "final_layer.adaln_proj.linear"]
    endings = {"lora_A.weight": Role.DOWN, "lora_up.weight": Role.UP, "lora_B.my_style.weight": Role.UP}
    endings |= {"lora.down.weight": Role.DOWN, "alpha": Role.ALPHA, "diff": Role.DIFF, "diff_b": Role.DIFF_BIAS}
    for _ in range(500):
        layer, ending = chance.choice(layers), chance.choice(list(endings))
        wrappers = chance.choices(["base_model.", "model.", "diffusion_model.", "_orig_mod."], k=chance.randrange(4))
        name = chance.choice(["".join(wrappers) + layer, f"lora_unet_{layer.replace('.', '_')}"])
        assert parse_key(f"{name}.{ending}")[:2] == (layer, endings[ending])


def test_any_lora_file_changes_only_tensors_that_it_fits(chance, checkpoint, single_files, tmp_path):
    layers = {"blocks.1.mlp.fc2": (64, 192), "blocks.0.attn.qkv_proj": (768, 64), "blocks.9.norm1": (64,)}
    endings = ["lora_up.weight", "lora_down.weight", "alpha", "diff", "diff_b", "reshape_weight", "weight", "lora_A"]

    def attempt():
        layer = chance.choice(list(layers))
        shapes = {f"{layer}.lora_up.weight": (layers[layer][0], 2), f"{layer}.lora_down.weight": (2, layers[layer][-1])}
        for _ in range(chance.randrange(3)):
            name = (
                f"{chance.choice([*layers, 'final_layer.video_out', '', '.', 'lora_unet_'])}.{chance.choice(endings)}"
            )
            shapes[name] = tuple(chance.choices([0, 1, 2, 64, 96, 192], k=chance.randrange(4)))
        dtypes = chance.choices([torch.float32, torch.int8, torch.bool], [20, 1, 1], k=len(shapes))
        tensors = {
            name: torch.ones(size, dtype=dtype) for (name, size), dtype in zip(shapes.items(), dtypes, strict=True)
        }
        keys = chance.sample(["alpha", "lora_adapter_metadata", "qkv_layout", "base_schedule"], chance.random() < 0.3)
        path = files.save(tmp_path / "x.safetensors", tensors, {key: json.dumps(chance.choice(ODD)) for key in keys})
        [adapter] = open_loras([Lora(path)], checkpoint)
        return adapter, recipe_of(adapter)

    stored = read_header(single_files["model"]).tensors
    for adapter, _ in answers(attempt, 600):
        for name, change in ((name, change) for name, own in adapter.changes.items() for change in own):
            made = (change.tensors[0].shape[0], *change.tensors[-1].shape[1:])
            assert made == stored[name].shape and math.isfinite(change.scale)


def test_any_message_arrives_as_it_left_and_a_damaged_one_is_at_worst_a_broken_connection(chance):
    def tree(depth):
        size = chance.choices([0, 1, 3], k=chance.randrange(3))
        leaves = [chance.choice(ODD[:14] + ODD[15:24]), torch.bfloat16, ClipShape(32, 64, 5), torch.randn(size).half()]
        if not depth or chance.random() < 0.3:
            return chance.choice(leaves)
        items = [tree(depth - 1) for _ in range(chance.randrange(4))]
        return chance.choice([tuple(items), dict(zip(["tensor", "record", "dict"], items, strict=False))])

    wire = {"record": ["ClipShape", {"dict": {"width": 1, "height": 2, "frames": {"tensor": ["F32", [2, 1]]}}}]}
    broken = 0
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for _ in range(400):
            with socket.create_connection(listener.getsockname()) as near, listener.accept()[0] as far:
                Channel(near).send(sent := tree(3))
                assert repr(Channel(far).receive()) == repr(sent)
                record = {"record": [chance.choice(list(RECORDS)), {"dict": {"fn": chance.choice(ODD)}}]}
                text = json.dumps(chance.choice([damaged(wire, chance), record])).encode()
                near.sendall(len(text).to_bytes(4, "big") + text + bytes(8))
                near.shutdown(socket.SHUT_WR)
                try:
                    Channel(far).receive()
                except ConnectionError:
                    broken += 1
    assert 100 < broken < 400
