"""Gradients, or an error that says why there are none."""

from collections.abc import Sequence

import torch
from torch import Tensor


def gradients_of(score: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Zero for a tensor that the score does not depend on."""
    if not score.requires_grad or not all(tensor.requires_grad for tensor in tensors):
        raise ValueError(
            "No gradient flows from the model's output to its layers. Remove any no_grad, detach "
            "or conversion to numpy from the forward function, and give its checkpoints "
            "use_reentrant=False. Or use MHE, which needs no gradient."
        )
    gradients = torch.autograd.grad(score, tensors, materialize_grads=True)
    if not all(gradient.isfinite().all() for gradient in gradients):
        raise ValueError("The model's gradients are NaN or infinite. Try it in float32.")
    return gradients
