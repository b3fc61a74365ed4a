"""Nodes that only the tests' ComfyUI has: they let a test see a value, or supply one."""

import importlib.util
import os
import sys
import threading
import time
import types

import comfy.conds
import comfy.model_management
import comfy.model_sampling
import comfy.nested_tensor
import comfy.utils
import comfy.weight_adapter
import psutil
import torch
from comfy_config import config_parser


class SaveValue:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "save", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",), "path": ("STRING",)}}

    def save(self, value, path):
        if isinstance(value, dict) and "samples" in value:
            value = tuple(value["samples"].unbind()) if value["samples"].is_nested else value["samples"]
        torch.save(value, path)
        return ()


class LoadConditioning:
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"path": ("STRING",)}}

    def load(self, path):
        return (torch.load(path),)


class LoadLatent(LoadConditioning):
    RETURN_TYPES = ("LATENT",)

    def load(self, path):
        return ({name: comfy.nested_tensor.NestedTensor(pair) for name, pair in torch.load(path).items()},)


class LoadAnything(LoadConditioning):
    RETURN_TYPES = ("*",)


class Wait:
    """A slow node that, like most of ComfyUI's own, does not look for a cancel. It ends once the file exists."""

    RETURN_TYPES, FUNCTION = ("*",), "wait"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",), "path": ("STRING",)}}

    def wait(self, value, path):
        while not os.path.exists(path):
            time.sleep(0.05)
        return (value,)


class HalfWindows:
    """Context windows as another pack might cut them: the two halves of the video and of the sound, apart."""

    def should_use_context(self, *arguments):
        return True

    def execute(self, predict, model, conds, x, timestep, options):
        shapes = conds[0][0]["model_conds"]["latent_shapes"].cond
        video, audio = comfy.utils.unpack_latents(x, shapes)
        halves = []
        for first, parts in enumerate(zip(video.chunk(2, dim=2), audio.chunk(2, dim=3), strict=True)):
            window, sizes = comfy.utils.pack_latents(parts)
            [cond] = conds[0]
            cond = cond | {"model_conds": cond["model_conds"] | {"latent_shapes": comfy.conds.CONDConstant(sizes)}}
            options["transformer_options"]["context_window"] = types.SimpleNamespace(index_list=[first])
            halves.append(comfy.utils.unpack_latents(predict(model, [[cond]], window, timestep, options)[0], sizes))
        videos, audios = zip(*halves, strict=True)
        joined = comfy.utils.pack_latents([torch.cat(videos, dim=2), torch.cat(audios, dim=3)])[0]
        return [joined, torch.zeros_like(joined)]


def my_block_patch(arguments, original):
    return original["original_block"](arguments)


class PatchModel:
    """Changes a MODEL as some other pack's node would."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "how": ("STRING",), "path": ("STRING",)}}

    def patch(self, model, how, path):
        model, qkv = model.clone(), "diffusion_model.blocks.0.attn.qkv_proj.weight"
        if how == "block":
            model.set_model_patch_replace(my_block_patch, "dit", "double_block", 0)
        elif how == "layer":
            model.add_object_patch("diffusion_model.blocks.0.mlp", torch.nn.Identity())
        elif how == "option":
            model.model_options["transformer_options"]["my_option"] = 1
        elif how == "reach":
            model.model.diffusion_model.blocks[0].attn.forward = print
        elif how == "hint":  # as the newest LoRA loader looks for a place for a file's attention hints
            assert not hasattr(model.get_model_object("diffusion_model.blocks.0.attn"), "comfy_attention")
        elif how == "windows":
            model.model_options["context_handler"] = HalfWindows()
        elif how == "crowd":  # at every step ComfyUI needs all memory, as it may for a preview model

            def crowd(apply, arguments):
                manager = comfy.model_management
                manager.free_memory(1e30, manager.get_torch_device(), keep_loaded=[manager.LoadedModel(model)])
                return apply(arguments["input"], arguments["timestep"], **arguments["c"])

            model.set_model_unet_function_wrapper(crowd)
        elif how == "fail":  # late in the run, for as long as the file exists

            def fail(apply, arguments):
                if arguments["timestep"][0] < 0.9 and os.path.exists(path):
                    raise RuntimeError("Another pack's node has failed.")
                return apply(arguments["input"], arguments["timestep"], **arguments["c"])

            model.set_model_unet_function_wrapper(fail)
        elif how == "slice":  # k alone, as ComfyUI maps a diffusers LoRA
            up = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
            adapter = comfy.weight_adapter.LoRAAdapter(set(), (up, up[:64].T / 8, 2.0, None, None, None))
            model.add_patches({(qkv, (0, 256, 256)): adapter}, 0.9)
        elif how == "one call":  # with the masks that ComfyUI passes from 0.34 on

            def call(apply, arguments):
                masks = dict(zip(("denoise_mask", "audio_denoise_mask"), torch.load(path), strict=True))
                denoised = apply(arguments["input"], arguments["timestep"], **arguments["c"], **masks)
                both = (
                    comfy.utils.unpack_latents(x, arguments["c"]["latent_shapes"])
                    for x in (arguments["input"], denoised)
                )
                torch.save(tuple(both), f"{path} seen")
                return denoised

            model.set_model_unet_function_wrapper(call)
        return (model,)


class ChangeHost:
    """Until the next of these nodes, ComfyUI is a version that has changed a sign."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "change", True
    real = comfy.model_sampling.CONST.calculate_denoised

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"sign": ("INT", {"min": -1})}}

    def change(self, sign):
        comfy.model_sampling.CONST.calculate_denoised = lambda own, s, v, x: ChangeHost.real(own, s, sign * v, x)
        return ()


class ImportAgain:
    """Imports a pack under a new name, and writes down what an import must leave alone."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "look", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"folder": ("STRING",), "path": ("STRING",)}}

    async def look(self, folder, path):
        def state():
            children, threads = [own.pid for own in psutil.Process().children()], threading.active_count()
            return list(sys.path), dict(os.environ), children, threads, torch.cuda.is_initialized()

        before, spec = state(), importlib.util.spec_from_file_location("again", f"{folder}/__init__.py")
        spec.loader.exec_module(sys.modules.setdefault("again", importlib.util.module_from_spec(spec)))
        for node in await sys.modules["again"].comfy_entrypoint().get_node_list():
            node.define_schema()
        assert "again.nodes.model" in sys.modules and "again.nodes.proxies.model_patcher" not in sys.modules
        torch.save((before, state(), config_parser.extract_node_configuration(folder).model_dump()), path)
        return ()


class HostMemory:
    """Writes down what ComfyUI counts as loaded, after it has made room for that many more bytes."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "look", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"after": ("*",), "room": ("FLOAT", {"max": 1e30}), "path": ("STRING",)}}

    def look(self, after, room, path):
        manager = comfy.model_management
        manager.free_memory(room, manager.get_torch_device())
        torch.save({type(own.model).__name__: own.loaded_size() for own in manager.loaded_models()}, path)
        return ()


class DecodeAtEachStep:
    """Shows previews as some packs do: with a whole VAE, in the middle of the run."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "vae": ("VAE",)}}

    def patch(self, model, vae):
        def decode(apply, arguments):
            denoised = apply(arguments["input"], arguments["timestep"], **arguments["c"])
            vae.decode(comfy.utils.unpack_latents(denoised, arguments["c"]["latent_shapes"])[0])
            return denoised

        model = model.clone()
        model.set_model_unet_function_wrapper(decode)
        return (model,)


NODE_CLASS_MAPPINGS = {
    "TestDecodeAtEachStep": DecodeAtEachStep,
    "TestLoadAnything": LoadAnything,
    "TestWait": Wait,
    "TestChangeHost": ChangeHost,
    "TestPatchModel": PatchModel,
    "TestLoadLatent": LoadLatent,
    "TestImportAgain": ImportAgain,
    "TestHostMemory": HostMemory,
    "TestSaveValue": SaveValue,
    "TestLoadConditioning": LoadConditioning,
}
