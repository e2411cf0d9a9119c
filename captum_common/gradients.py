"""Borrowing a model in order to differentiate through it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .arguments import rows_per_pass
from .classifier import Classifier
from .model_state import frozen, without_checkpointing
from .outputs import Output


@contextmanager
def borrowed_for_gradients(
    method: str,
    forward_func: Callable[..., Any],
    models: Sequence[nn.Module],
    images: Tensor,
    additional_forward_args: Any,
    output: Output,
    internal_batch_size: int | None,
) -> Iterator[Classifier]:
    """In eval mode, with frozen weights, and outside any inference mode of the caller's."""
    if images.ndim != 4:
        raise ValueError(
            f"{method} takes images (B, C, H, W), not shape {tuple(images.shape)}. "
            "MHE explains volumes."
        )
    if not models:
        raise ValueError(
            "forward_func is not a module, and none was found behind it. Pass the network as "
            "model=; or, to CoIBA, IBA or a CAM, the modules to hook as layer=."
        )
    if isinstance(forward_func, nn.DataParallel):  # its replicas would each see a part
        forward_func = forward_func.module
    with torch.inference_mode(False):
        model = Classifier(
            forward_func,
            images,
            additional_forward_args=additional_forward_args,
            output=output,
            batch_size=rows_per_pass(images, internal_batch_size),
            models=models,
        )
        with model.session(), frozen(models), without_checkpointing(models):
            yield model


def gradients_of(score: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Zero for a tensor that the score does not depend on."""
    if not score.requires_grad or not all(tensor.requires_grad for tensor in tensors):
        raise ValueError(
            "No gradient flows from the model's output to its layers. Remove any no_grad, detach "
            "or conversion to numpy from the forward function, or use MHE, which needs none."
        )
    gradients = torch.autograd.grad(score, tensors, materialize_grads=True)
    if not all(gradient.isfinite().all() for gradient in gradients):
        raise ValueError("The model's gradients are NaN or infinite. Try it in float32.")
    return gradients
