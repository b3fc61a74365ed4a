"""The transformer in this process, where its reads and its operators can be watched."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from h3_core.architecture import Part
from h3_core.attention.backends import sdpa
from h3_core.checkpoint.checkpoint import open_checkpoint
from h3_core.model.adaln import AdaLNTable
from h3_core.model.audio_vae import AudioDecoder, AudioEncoder
from h3_core.model.packing import Packing
from h3_core.model.sequence_setup import set_up_sequence
from h3_core.model.vae_tiling import TileGrid
from h3_core.model.video_vae.decoder import VideoDecoder, offloaded_decoder_blocks
from h3_core.model.video_vae.encoder import VideoEncoder
from h3_core.ops.linear import DenseLinear
from h3_core.parallel.comm.communicator import SingleRank
from h3_core.parallel.tensor_parallel import TPShard
from h3_core.parallel.vae_tiles import spread
from h3_core.weights.loader import OnDisk, Weights
from support import difference, layouts, quantise, runs
from support.forward import ALONE, Watched, blocks_of, forward, patches, resident


@pytest.fixture
def weights(checkpoint):
    return Weights(Watched(checkpoint.components[Part.DIT]), torch.device("cpu"), torch.float32)


def test_the_resident_transformer_holds_no_adaln_or_refiner_weights(checkpoint, weights):
    resident(checkpoint.dit, weights)
    assert "blocks.2.mlp.fc2.weight" in weights.source.reads
    assert not [name for name in weights.source.reads if "adaln" in name or "time_" in name or "refiner" in name]


def test_adaln_weights_are_read_once_for_a_plan_and_again_only_for_a_new_time(checkpoint, weights):
    table, reads = AdaLNTable(checkpoint.dit, weights), weights.source.reads
    times = [index / 40 for index in range(40)]
    table.plan(times)
    table.at(times[:4])
    table.plan(times[::2])
    assert reads.count("blocks.0.adaln_proj.linear.weight") == 1
    late = table.at([0.123, 0.5])
    assert reads.count("blocks.0.adaln_proj.linear.weight") == 2
    fresh = AdaLNTable(checkpoint.dit, weights)
    fresh.plan([0.9, 0.5, 0.7, 0.123])
    assert difference(tuple(late), tuple(fresh.at([0.123, 0.5]))) == 0


def test_the_table_forgets_old_times(checkpoint, weights):
    table = AdaLNTable(checkpoint.dit, weights)
    for times in ([0.5], [index / 1000 for index in range(200)], [0.9]):
        table.plan(times)
    weights.source.reads.clear()
    table.at([0.199])
    assert not weights.source.reads
    table.at([0.5])
    assert weights.source.reads


def test_a_tensor_parallel_slice_is_a_view_of_the_file(checkpoint, weights):
    block = blocks_of(resident(checkpoint.dit, weights, TPShard(range(2, 5), range(8, 24), range(2, 5))))[0]
    whole = weights.stored("blocks.0.attn.out_proj.weight", 64, 256)
    assert block.attn.out.weight.shape == (64, 96) and block.attn.out.weight.data_ptr() == whole[:, 64:].data_ptr()
    assert [layer.weight.shape for layer in block.attn.qkv.layer.layers] == [(96, 64)] * 3
    assert [layer.weight.shape for layer in block.mlp.fc1.layers] == [(16, 64)] * 2


@pytest.mark.parametrize("source", ["diffusers_folder", "official_folder", "single_files"])
@pytest.mark.parametrize("shard", [None, TPShard(range(2, 5), range(8, 24), range(2, 5))], ids=["whole", "shard"])
def test_on_a_device_qkv_and_fc1_are_one_matrix_each_with_the_same_result(monkeypatch, request, lora, source, shard):
    files = request.getfixturevalue(source)
    checkpoint = open_checkpoint(files["model"] if source == "single_files" else files, {})
    component, x = checkpoint.components[Part.DIT], torch.randn(9, 64)
    weights = Weights(OnDisk(component), torch.device("cpu"), torch.float32, patches=patches(checkpoint, lora))
    mapped = blocks_of(resident(checkpoint.dit, weights, shard))[1]
    monkeypatch.setattr(Weights, "in_place", False)
    copied = blocks_of(resident(checkpoint.dit, weights, shard))[1]
    assert isinstance(copied.attn.qkv.layer.base, DenseLinear) and isinstance(copied.mlp.fc1.base, DenseLinear)
    assert difference((*copied.attn.qkv(x), copied.mlp.fc1(x)), (*mapped.attn.qkv(x), mapped.mlp.fc1(x))) < 1e-5


def test_a_pattern_is_told_the_step_the_sigma_and_the_block(checkpoint, weights):
    positions = []

    def pattern(q, k, v, position):
        positions.append(tuple(position))
        return sdpa.plain(q, k, v, False)

    conditioning, dit = runs.conditioning(checkpoint, 131), resident(checkpoint.dit, weights)
    ctx = set_up_sequence(dit, weights, conditioning.text, Packing(conditioning, runs.SHAPE), ALONE, None, pattern)
    modulation = AdaLNTable(checkpoint.dit, weights).at([0.2, 0.4, 0.999, 1.0])
    dit(torch.zeros(42, 96), torch.zeros(74, 32), modulation, ctx.at_step(4, 0.8))
    assert positions == [(4, 0.8, 0), (4, 0.8, 1), (4, 0.8, 2)]


def test_a_middle_keyframe_sits_at_its_frames_time(checkpoint):
    """Frame 9 starts latent frame 3, since latent frames cover 1, 4, 4, 4, 4 frames."""
    packing = Packing(runs.conditioning(checkpoint, 131), runs.SHAPE)
    keyframe, clip = (packing.positions[rows.start : rows.stop] for rows in (packing.conditions[0][0], packing.video))
    assert difference(keyframe, clip.view(7, 6, 3)[3]) < 1e-9


@pytest.mark.parametrize("source", ["diffusers_folder", "official_folder"])
def test_chunks_change_nothing_but_rounding(monkeypatch, request, lora, source):
    checkpoint = open_checkpoint(request.getfixturevalue(source), {})
    arguments = checkpoint, sdpa.plain, 173, torch.float32, torch.device("cpu"), [lora]
    whole = forward(*arguments)
    monkeypatch.setattr("h3_core.runtime.memory.CHUNK_TOKENS", 17)
    assert difference(forward(*arguments), whole) < 1e-5


class StrictDevice(TorchDispatchMode):
    """Holds the meta device to an accelerator's rules, Ascend's lack of float64 and float8 included.

    It has no values either.
    """

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if (
            operator is torch.ops.aten._to_copy.default
            and inputs[0].is_meta
            and kwargs.get("device") == torch.device("cpu")
        ):
            return torch.zeros(inputs[0].shape, dtype=inputs[0].dtype)
        assert len({x.device for x in inputs if x.ndim}) <= 1, f"{operator} mixes devices"
        result = operator(*args, **(kwargs or {}))
        outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if any(x.is_meta for x in outputs):
            assert not {x.dtype for x in inputs + outputs} & {torch.float64, torch.float8_e4m3fn}, operator
        return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_transformer_keeps_to_its_device(official_folder, lora, dtype):
    checkpoint = open_checkpoint(official_folder, {})
    with StrictDevice():
        video, audio = forward(checkpoint, sdpa.plain, 131, dtype, torch.device("meta"), [lora])
    assert (video.shape, audio.shape, video.dtype, video.is_meta) == ((42, 96), (74, 32), torch.float32, True)


@pytest.mark.parametrize("kind", ["pruned int8", "pruned fp8", "nvfp4"])
def test_so_does_the_dequantising_path(single_files, tmp_path, kind):
    path = layouts.save(tmp_path / "dit.safetensors", quantise.transformer(single_files["model"], kind))
    checkpoint = open_checkpoint(path, {})
    with StrictDevice():
        assert forward(checkpoint, sdpa.plain, 131, torch.bfloat16, torch.device("meta"))[0].shape == (42, 96)


def decoder(config, weights):
    blocks = offloaded_decoder_blocks(config, weights)
    blocks.fill()
    return VideoDecoder(config, weights, blocks)


def test_the_vaes_keep_to_their_device(checkpoint):
    meta = torch.device("meta")
    video, audio = (
        (vae.config, Weights(OnDisk(vae), meta, torch.float16))
        for vae in (checkpoint.components[part] for part in (Part.VIDEO_VAE, Part.AUDIO_VAE))
    )
    with StrictDevice():
        moments = VideoEncoder(*video)(torch.zeros(3, 17, 32, 32, dtype=torch.uint8, device=meta))
        tile = decoder(*video)(torch.zeros(2, 24, 7, 16, 16, device=meta))[0]
        frames = TileGrid(video[0], 18, 18).join([tile] * 4, 16)
        sound = AudioDecoder(*audio)(AudioEncoder(*audio)(torch.zeros(2, 1600, device=meta)))
    assert (moments.shape, moments.dtype) == ((48, 5, 2, 2), torch.float32)
    assert (frames.shape, frames.dtype) == ((3, 28, 288, 288), torch.float16)
    assert (sound.shape, sound.dtype) == ((2, 1600), torch.float32)


def test_the_float16_decoder_stays_close_to_float32(checkpoint):
    vae, latents = checkpoint.components[Part.VIDEO_VAE], torch.randn(1, 24, 7, 2, 2)
    half, full = (
        decoder(vae.config, Weights(OnDisk(vae), torch.device("cpu"), dtype))(latents)
        for dtype in (torch.float16, torch.float32)
    )
    assert 0 < difference(half, full) < 1 / 255


def test_tiles_decode_in_batches_as_they_do_alone(checkpoint):
    vae, latents = checkpoint.components[Part.VIDEO_VAE], torch.randn(7, 24, 7, 2, 2)
    network, batches = decoder(vae.config, Weights(OnDisk(vae), torch.device("cpu"), torch.float32)), []
    alone = [network(tile[None])[0] for tile in latents]
    batched = spread(
        SingleRank(), 0, 7, lambda tiles: batches.append(len(tiles)) or network(latents[tiles]), alone[0], 4
    )
    assert batches == [4, 3] and difference(tuple(batched), tuple(alone)) < 1e-5
