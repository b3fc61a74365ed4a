"""Stand-ins for nodes of newer ComfyUI versions. Each leaves on the MODEL what the real one does, and computes nothing.

ComfyUI drops a pack's node if it has one of that ID itself, so on a newer host the tests meet the real nodes.
The names of the classes, functions and closure variables are those by which H3 Pool recognises the real ones.
"""

import json
import re

import comfy.model_management
import comfy.model_patcher
import comfy.nested_tensor
import comfy.utils
import folder_paths
import node_helpers
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP
from comfy_api.latest import io

OVERRIDE = "optimized_attention_override"


def never_called(*arguments):
    raise AssertionError(f"a patch ran in ComfyUI's process: {arguments!r:.100}")


def attention_pytorch():
    never_called()


def attention_comfy_kitchen_int8():
    never_called()


def attention_of_another_pack():
    never_called()


class ModelPatcher:
    @staticmethod
    def set_model_optimized_attention(model, optimized_attention):
        def optimized_attention_override(*arguments):
            never_called(optimized_attention)

        model.model_options["transformer_options"][OVERRIDE] = optimized_attention_override


class AttentionBackend:
    """As on a machine that has comfy-kitchen's kernel."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "attention": ("STRING",)}}

    def patch(self, model, attention):
        functions = {"pytorch attention": attention_pytorch, "comfy kitchen attention": attention_comfy_kitchen_int8}
        model = model.clone()
        ModelPatcher.set_model_optimized_attention(model, functions.get(attention, attention_of_another_pack))
        return (model,)


class Settings:
    """A patch's attributes. Unlike a SimpleNamespace, it compares by identity."""

    def __init__(self, **settings):
        vars(self).update(settings)


def make_attention_override(patch, previous):
    def override(*arguments):
        never_called(patch, previous)

    return override


def make_h3_block_patch(block, patch):
    def block_patch(*arguments):
        never_called(block, patch)

    return block_patch


def sigma_range(model, start_percent, end_percent):
    to_sigma = model.get_model_object("model_sampling").percent_to_sigma
    return {"sigma_start": float(to_sigma(start_percent)), "sigma_end": float(to_sigma(end_percent))}


class SparseAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls):
        methods = {"sol-attn": "tau", "sla": "keep_percent", "vsa": "keep_percent"}
        options = [io.DynamicCombo.Option(method, [io.Float.Input(name)]) for method, name in methods.items()]
        inputs = [io.Model.Input("model"), io.DynamicCombo.Input("selection", options=options)]
        inputs += [io.Float.Input(name) for name in ("start_percent", "end_percent")]
        inputs += [io.String.Input(name) for name in ("dense_blocks", "sink_conditioning")]
        inputs += [io.Int.Input(name) for name in ("min_tokens", "extra_tokens")]
        return io.Schema("BlockSparseAttention", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model, selection, start_percent, end_percent, dense_blocks, **settings):
        patch = Settings(
            tau=selection.get("tau", 1.3),
            topk_ratio=selection.get("keep_percent", 0) / 100,
            vsa=selection["selection"] == "vsa",
            dense_blocks=set(map(int, re.findall("[0-9]+", dense_blocks))),
            **sigma_range(model, start_percent, end_percent),
            **settings,
        )

        def put_on_top(patcher, timestep, model_options):
            options = model_options["transformer_options"]
            if options.get(OVERRIDE) not in ours:
                ours.append(make_attention_override(patch, options.get(OVERRIDE)))
                options[OVERRIDE] = ours[-1]

        model, ours = model.clone(), []
        put_on_top(model, None, model.model_options)
        model.add_callback_with_key(CallbacksMP.ON_PREPARE_STATE, "block_sparse_attention", put_on_top)
        for index, block in enumerate(model.get_model_object("diffusion_model").blocks):
            patch.has_gates = block.attn.to_gate_compress is not None
            model.set_model_patch_replace(make_h3_block_patch(block, patch), "dit", "double_block", index)
        return io.NodeOutput(model)


class FunControlLoader:
    """Load Model Patch, for a ControlNet of H3's. It keeps the tensors, and no path."""

    RETURN_TYPES, FUNCTION = ("MODEL_PATCH",), "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"name": ("STRING",)}}

    def load(self, name):
        path = folder_paths.get_full_path("model_patches", name) or name
        tensors, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
        network = type("FunControl", (torch.nn.Module,), {"state_dict": lambda *_, **__: tensors})()
        network.injection_layers = tuple(json.loads(metadata["control_blocks_places"]))
        manager = comfy.model_management
        return (comfy.model_patcher.ModelPatcher(network, manager.get_torch_device(), manager.unet_offload_device()),)


class MiniMaxH3FunControlPatch(Settings):
    control_latent = None

    def wrapper(self, executor, x, timestep, context, transformer_options, **options):
        is_active = self.sigma_end <= float(transformer_options["sigmas"][0]) <= self.sigma_start
        if is_active and self.control_latent is None:
            loaded = comfy.model_management.loaded_models(only_currently_used=True)
            self.control_latent = self.vae.encode(self.control_video)
            assert self.control_latent.shape == x[0].shape, "the stand-in does not fit the video to the clip"
            comfy.model_management.load_models_gpu(loaded)
            print("A ControlNet encoded its hint.", flush=True)
        return executor(x, timestep, context, transformer_options, **options)


class MiniMaxH3FunControlBlockPatch(Settings):
    __call__ = never_called

    def models(self):
        return [self.control_patch.model_patch]

    def cleanup(self):
        self.control_patch.control_latent = None


class FunControlNetApply:
    RETURN_TYPES, FUNCTION = ("MODEL",), "apply"

    @classmethod
    def INPUT_TYPES(cls):
        sockets = {"model": ("MODEL",), "model_patch": ("MODEL_PATCH",), "vae": ("VAE",), "control_video": ("IMAGE",)}
        return {"required": sockets | dict.fromkeys(("strength", "start_percent", "end_percent"), ("FLOAT",))}

    def apply(self, model, start_percent, end_percent, **settings):
        patch = MiniMaxH3FunControlPatch(**settings, **sigma_range(model, start_percent, end_percent))
        model = model.clone()
        model.add_wrapper(WrappersMP.DIFFUSION_MODEL, patch.wrapper)
        earlier = model.model_options["transformer_options"].get("patches_replace", {}).get("dit", {})
        for index in patch.model_patch.model.injection_layers:
            previous = earlier.get(("double_block", index))
            block_patch = MiniMaxH3FunControlBlockPatch(control_patch=patch, block_index=index, previous=previous)
            model.set_model_patch_replace(block_patch, "dit", "double_block", index)
        return (model,)


class AddGuide:
    """For one picture."""

    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "add"

    @classmethod
    def INPUT_TYPES(cls):
        sockets = {"positive": ("CONDITIONING",), "latent": ("LATENT",), "vae": ("VAE",), "image": ("IMAGE",)}
        return {"required": sockets | {"frame_idx": ("INT",)}, "optional": {"audio_vae": ("VAE",)}}

    def add(self, positive, latent, vae, image, frame_idx, audio_vae=None):
        height, width = (16 * side for side in latent["samples"].unbind()[0].shape[3:])
        picture = comfy.utils.common_upscale(image[:1].movedim(-1, 1), width, height, "lanczos", "center")
        guide = {"resolved_frame_index": frame_idx, "latent": vae.encode(picture.movedim(1, -1))}
        return (node_helpers.conditioning_set_values(positive, {"minimax_keyframes": [guide]}, append=True),)


class EmptyStill:
    """What a newer ComfyUI's sampler makes of Empty Latent Image for H3: one frame, and two latents of sound."""

    RETURN_TYPES, FUNCTION = ("LATENT",), "make"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": dict.fromkeys(("width", "height", "batch_size"), ("INT",))}

    def make(self, width, height, batch_size):
        video = torch.zeros(batch_size, 24, 1, round(height / 16), round(width / 16))
        return ({"samples": comfy.nested_tensor.NestedTensor((video, torch.zeros(batch_size, 32, 2, 2)))},)


NODE_CLASS_MAPPINGS = {
    "ModelAttentionBackend": AttentionBackend,
    "TestAttentionBackend": type("TestAttentionBackend", (AttentionBackend,), {}),
    "BlockSparseAttention": SparseAttention,
    "TestFunControlLoader": FunControlLoader,
    "MiniMaxH3FunControlNetApply": FunControlNetApply,
    "TestFunControlNetApply": type("TestFunControlNetApply", (FunControlNetApply,), {}),
    "MiniMaxH3AddGuide": AddGuide,
    "TestEmptyStill": EmptyStill,
}
