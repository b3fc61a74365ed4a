"""Nodes that only the tests' ComfyUI has: they let a test see a value, or supply one."""

import comfy.model_management
import torch


class SaveValue:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "save", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",), "path": ("STRING",)}}

    def save(self, value, path):
        torch.save(tuple(value["samples"].unbind()) if isinstance(value, dict) and "samples" in value else value, path)
        return ()


class LoadConditioning:
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"path": ("STRING",)}}

    def load(self, path):
        return (torch.load(path),)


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


NODE_CLASS_MAPPINGS = {
    "TestHostMemory": HostMemory,
    "TestSaveValue": SaveValue,
    "TestLoadConditioning": LoadConditioning,
}
