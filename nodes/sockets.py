"""What the nodes' schemas share."""

from comfy_api.latest import io

CATEGORY = "H3 Pool"
H3Socket = io.Custom("H3_POOL")
ConditionsSocket = io.Custom("H3_POOL_CONDITIONS")


def h3_input() -> io.Input:
    return H3Socket.Input("h3", tooltip="From Load H3.")
