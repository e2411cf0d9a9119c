"""Measuring statistics over a stream of images."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from captum_common.arguments import image_batch
from captum_common.forward import Forward
from captum_common.identity import fingerprints
from captum_common.layers.anatomy import Site
from captum_common.layers.hooks import on_outputs
from captum_common.layers.responses import outputs_of
from captum_common.layers.tracing import probe_images
from captum_common.layout import Axes

from .plan import Plan
from .statistics import RunningMoments, Statistics


def batches_of(images: Any, axes: Axes = None) -> Iterator[Tensor]:
    """Batches from a tensor, a data loader or a data set, with or without labels."""
    if isinstance(images, str) or not hasattr(images, "__getitem__") | hasattr(images, "__iter__"):
        raise TypeError(
            f"calibrate takes a tensor or an iterable of batches, not a {type(images).__name__}. "
            "For a folder, use a DataLoader or the command `captum-faithful calibrate`."
        )
    for item in [images] if isinstance(images, Tensor) else images:
        batch = item[0] if isinstance(item, tuple | list) and item else item
        if isinstance(batch, Mapping):
            batch = batch.get("pixel_values", batch)
        if isinstance(batch, Tensor) and batch.ndim == 3:
            batch = batch[None]
        yield image_batch(batch, axes)


def measure(
    forward: Forward, plan: Plan, batches: Iterable[Tensor], *, synthetic: bool = False
) -> Statistics:
    moments = {name: RunningMoments() for name in plan.names}

    def tokens_of(batch: Tensor, rows: slice) -> dict[str, Tensor]:
        """Only a pass that ends counts, since one that runs out of memory is repeated."""
        seen: dict[str, Tensor] = {}
        with on_outputs({site.module: partial(_keep, seen, site) for site in plan.sites}):
            forward.run_other(batch[rows])
        return seen

    for batch in batches:
        if batch.shape[1:] != plan.input_shape:
            raise ValueError(
                f"Calibration images must share one shape, but {tuple(batch.shape[1:])} follows "
                f"{plan.input_shape}. Resize them as you resize the model's inputs."
            )
        for seen in forward.chunks.map(partial(tokens_of, batch), len(batch)):
            for name, tokens in seen.items():
                moments[name].add(tokens)
    n_images = moments[plan.names[0]].count
    if n_images < 2:
        raise ValueError(f"Calibration needs two images or more for a spread, and got {n_images}.")
    layers = [running.result() for running in moments.values()]
    (weights, running), response = fingerprints(plan.image_modules), respond(forward, plan)
    return Statistics(
        plan.names, layers, plan.input_shape, weights, n_images, synthetic, response, running
    )


def respond(forward: Forward, plan: Plan) -> Tensor | None:
    """The last layer's tokens for a fixed image, which show what the weights do not: an adapter
    that was switched or scaled. None with further arguments, which may differ in every call."""
    if forward.arguments:
        return None
    probe = probe_images(plan.input_shape)[:1]
    outputs = outputs_of(forward.run_other, [site.module for site in plan.sites], probe, seed=0)
    ran = all(output.ndim for output in outputs)  # if not, the fit names the missing layer
    return plan.sites[-1].tokens.to_tokens(outputs[-1])[0] if ran else None


def _keep(seen: dict[str, Tensor], site: Site, output: Tensor) -> None:
    seen[site.name] = site.tokens.to_tokens(output).clone()
