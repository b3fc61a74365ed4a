"""Saved ComfyUI workflows as data: reading their graphs, and switching their loaders to the pool and back."""
