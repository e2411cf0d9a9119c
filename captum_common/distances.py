"""How far masking has moved a model's output."""

import torch
from torch import Tensor

_NORMS = {"l1": 1.0, "l2": 2.0, "l4": 4.0, "linf": torch.inf}
DISTANCES = (*_NORMS, "dice", "target")


def distance(name: str, masked: Tensor, clean: Tensor, targets: Tensor) -> Tensor:
    """(rows,) for confidences of shape (rows, classes) and targets of shape (rows, k)."""
    if name == "target":
        return (masked - clean).gather(1, targets).abs().amax(1)
    if name == "dice":  # 1 - 2 p.q / (p.p + q.q), in a form that is exactly 0 for p = q
        total = (masked.square() + clean.square()).sum(1).clamp(min=torch.finfo(clean.dtype).tiny)
        return (masked - clean).square().sum(1) / total
    return torch.linalg.vector_norm(masked - clean, _NORMS[name], dim=1)
