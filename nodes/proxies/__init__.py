"""H3 Pool as a ComfyUI MODEL. Only this package relies on ComfyUI's internals, so it is imported only when needed.

The MODEL is ComfyUI's stock H3 with only the transformer replaced. So each ComfyUI version goes on stepping the audio
and blending masks in its own way.
"""
