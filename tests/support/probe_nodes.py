"""Nodes that only the tests' ComfyUI has: they let a test see a value, or supply one."""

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


NODE_CLASS_MAPPINGS = {"TestSaveValue": SaveValue, "TestLoadConditioning": LoadConditioning}
