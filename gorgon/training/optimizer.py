"""Muon for the matrices and Adam for the rest.

Muon gets further than Adam in the few thousand steps that a time budget allows. torch's own always computes in
bfloat16, which many CPUs only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
WEIGHT_DECAY = 0.1
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class Optimizer:
    def __init__(self, parameters: Iterable[Tensor], dtype: torch.dtype) -> None:
        self.parameters, self.dtype = list(parameters), dtype
        self.matrices = [p for p in self.parameters if p.ndim == 2]
        self.momenta = [torch.zeros_like(p) for p in self.matrices]
        self.adam = torch.optim.Adam([p for p in self.parameters if p.ndim != 2], betas=(0.9, 0.95))

    @torch.no_grad()
    def step(self, rate: float) -> None:
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()
        for matrix, momentum in zip(self.matrices, self.momenta, strict=True):
            momentum.lerp_(matrix.grad, 1 - MOMENTUM)
            update = _orthogonalise(matrix.grad.lerp(momentum, MOMENTUM).to(self.dtype))
            # Scaled to the size of an Adam update, so that one rate serves both.
            matrix.mul_(1 - rate * WEIGHT_DECAY).sub_(update, alpha=rate * 0.2 * max(matrix.shape) ** 0.5)
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"momenta": self.momenta, "adam": self.adam.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adam.load_state_dict(state["adam"])
        for momentum, saved in zip(self.momenta, state["momenta"], strict=True):
            momentum.copy_(saved)


def _orthogonalise(x: Tensor) -> Tensor:
    if x.shape[0] > x.shape[1]:
        return _orthogonalise(x.T).T
    a, b, c = NEWTON_SCHULZ
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
