"""The one training loop that all the demo's networks share."""

import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

WARM_UP = 50  # steps
DECAY_SHARE = 0.5  # the learning rate falls to zero over this last part of the steps
LOG_EVERY = 50


def minimise(
    name: str,
    loss: Callable[[], Tensor],
    steps: int,
    rate: float,
    parameters: Iterable[nn.Parameter],
    matrices: Iterable[nn.Parameter] = (),
    accumulate: int = 1,
) -> None:
    """Minimise `loss`, which draws a new batch each time. Muon trains the hidden `matrices`, and Adam the rest."""
    hidden = list(matrices)
    others = [x for x in parameters if x.requires_grad and all(x is not matrix for matrix in hidden)]
    optimisers: list[torch.optim.Optimizer] = [torch.optim.Adam(others, rate, betas=(0.9, 0.98), fused=True)]
    if hidden:
        optimisers.append(Muon(hidden, rate))
    total, started = 0.0, time.process_time()
    for step in range(1, steps + 1):
        for _ in range(accumulate):
            value = loss()
            value.backward()
            total += value.item() / accumulate
        nn.utils.clip_grad_norm_([*hidden, *others], 1.0)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate * min(1, step / WARM_UP, (steps + 1 - step) / (DECAY_SHARE * steps))
            optimiser.step()
            optimiser.zero_grad()
        if step % LOG_EVERY == 0:
            print(
                f"{name}: step {step}, loss {total / LOG_EVERY:.5f}, {time.process_time() - started:.0f} s", flush=True
            )
            total = 0.0


class Muon(torch.optim.Optimizer):
    """Momentum with orthogonalised updates. torch's own Muon multiplies in bfloat16, which many CPUs do very slowly."""

    def __init__(self, matrices: list[nn.Parameter], rate: float) -> None:
        super().__init__(matrices, {"lr": rate})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        [group] = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            momentum.lerp_(matrix.grad, 0.08)
            update = matrix.grad.lerp(momentum, 0.92).flatten(1)
            tall = update.shape[0] > update.shape[1]
            x = update.T if tall else update
            x = x / (x.norm() + 1e-9)
            for _ in range(5):  # Newton-Schulz steps, with the coefficients that Muon's authors published
                gram = x @ x.T
                x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
            matrix.mul_(1 - 0.02 * group["lr"])
            matrix.sub_((x.T if tall else x).reshape_as(matrix), alpha=group["lr"] * 0.2 * max(x.shape) ** 0.5)
