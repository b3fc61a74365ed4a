"""Writing ComfyUI graphs as nested calls, for tests that compare two ways to one result."""

import itertools

import torch


class Graphs:
    def __init__(self, comfy, files, folder):
        self._comfy, self._files, self._folder, self._nodes = comfy, files, folder, {}
        self._numbers = itertools.count()

    def __getattr__(self, kind):
        """`graphs.KSampler(...)` adds that node, and gives its first output."""

        def add(**inputs):
            self._nodes[name := f"{kind} {next(self._numbers)}"] = {"class_type": kind, "inputs": inputs}
            return [name, 0]

        return add

    def change(self, output, **inputs):
        """Change the inputs of the node that gives this output."""
        self._nodes[output[0]]["inputs"] |= inputs

    def file(self, value):
        torch.save(value, path := self._folder / f"value {next(self._numbers)}")
        return str(path)

    def h3(self, **changes):
        return self.H3PoolLoad(**self._files | changes)

    def models(self):
        """ComfyUI's own and ours, from one file."""
        return self.UNETLoader(unet_name=self._files["model"], weight_dtype="default"), self.H3PoolModel(h3=self.h3())

    def text(self, seed=0, tokens=7):
        states = torch.randn(1, tokens, 48, generator=torch.Generator().manual_seed(seed))
        return self.TestLoadConditioning(path=self.file([[states, {}]]))

    def empty(self):
        return self.EmptyMiniMaxH3LatentAV(width=96, height=64, length=22)

    def custom(self, model, sigmas, sampler="euler", conditioning=None, latent=None, noise=True):
        return self.SamplerCustomAdvanced(
            noise=self.RandomNoise(noise_seed=7) if noise else self.DisableNoise(),
            guider=self.BasicGuider(model=model, conditioning=conditioning or self.text()),
            sampler=self.KSamplerSelect(sampler_name=sampler),
            sigmas=sigmas,
            latent_image=latent or self.empty(),
        )

    def simple(self, model, steps=4, denoise=1.0):
        return self.BasicScheduler(model=model, scheduler="simple", steps=steps, denoise=denoise)

    def prompt(self, *outputs, folder=None):
        """The graph so far, with a node that saves each of these outputs."""
        self._paths = [str((folder or self._folder) / f"value {next(self._numbers)}") for _ in outputs]
        savers = [self.TestSaveValue(value=own, path=path)[0] for own, path in zip(outputs, self._paths, strict=True)]
        graph = dict(self._nodes)
        for name in savers:
            del self._nodes[name]
        return graph

    def queue(self, *outputs):
        self.job = self._comfy.queue(self.prompt(*outputs))
        return self._paths

    def values(self, *outputs):
        paths = self.queue(*outputs)
        assert self.job.ending == "execution_success", self.job.events[-1]
        return [torch.load(path) for path in paths]

    def error(self, output):
        self.queue(output)
        [error] = self.job.data("execution_error")
        return error["exception_message"]
