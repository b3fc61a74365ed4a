"""Weights with adapters merged by ComfyUI's own code. That runs in another process, since importing it sets globals."""

import subprocess
import sys

import torch


def merged(comfyui, folder, jobs):
    """Each job is (weights, [(an adapter's tensors, strength), ...]), under ComfyUI's names. Returns the weights."""
    torch.save(jobs, path := folder / "jobs.pt")
    subprocess.run([sys.executable, __file__, str(comfyui), str(path)], check=True)
    return torch.load(path)


def _merge(weights, adapters):
    import comfy.lora

    weights = dict(weights)
    layers = {f"diffusion_model.{name.removesuffix('.weight')}": name for name in weights if name.endswith(".weight")}
    for tensors, strength in adapters:
        for name, patch in comfy.lora.load_lora(tensors, layers).items():
            changed = comfy.lora.calculate_weight([(strength, patch, 1.0, None, None)], weights[name].clone(), name)
            assert not changed.equal(weights[name])  # ComfyUI only logs a failure
            weights[name] = changed
    return weights


if __name__ == "__main__":
    sys.path[0] = sys.argv[1]  # in place of this folder, whose modules would hide others
    from comfy.cli_args import args

    args.cpu = True
    torch.save({name: _merge(*job) for name, job in torch.load(sys.argv[2]).items()}, sys.argv[2])
