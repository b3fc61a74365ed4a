"""ComfyUI's entry point."""


def comfy_entrypoint() -> object:
    from .nodes import H3PoolExtension  # not at the top: tools that merely walk this folder have no ComfyUI

    return H3PoolExtension()
