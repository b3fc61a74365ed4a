"""H3 Pool as a MODEL. Only this package leans on ComfyUI's internals, and it is imported only when its node runs.

The MODEL is ComfyUI's own H3 with the transformer taken out, so each host steps audio and blends masks in its own way.
"""
