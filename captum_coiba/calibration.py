"""This module calibrates an explainer: it measures the statistics of the bottleneck's layers.

The statistics come from the user's images or from a saved file, and every call checks that they
still fit the model. Without any, the noise comes from the example itself (see `shuffling.py`).
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from captum_common.arguments import Call, DType
from captum_common.axes import Axes, in_users_layout
from captum_common.batch import image_batch
from captum_common.explainer import refuses_call_options
from captum_common.layers.anatomy import Anatomy
from captum_common.layers.explainer import LayerExplainer
from captum_common.layers.hooks import on_outputs
from captum_common.layers.placement import Layers, Placement
from captum_common.layers.responses import outputs_of
from captum_common.layers.tokens import Site
from captum_common.layers.tracing import probe_images
from captum_common.question import Question
from captum_common.score.classes import Output
from captum_common.storage import fingerprints

from .plan import Plan, make_plan
from .statistics import RunningMoments, Statistics, load_statistics, save_statistics

Self = TypeVar("Self", bound="CalibratedLayers")

_RESPONSE_CHANGED = (
    "The model answers otherwise than when these statistics were measured, though its weights are "
    "the same. If an adapter was switched, scaled or disabled, calibrate again."
)


class CalibratedLayers(LayerExplainer[Plan]):
    """This base of CoIBA and IBA remembers their layers, and the statistics of those layers."""

    # A subclass says whether its bottleneck is at one layer, as IBA's is, or at many.
    _SINGLE_LAYER: ClassVar[bool]

    @refuses_call_options
    def __init__(
        self,
        forward_func: Callable[..., Any],
        layer: Layers | None = None,
        device_ids: list[int] | None = None,
        *,
        output: Output = "auto",
        model: nn.Module | None = None,
        site: str | None = None,
        first_block: int | None = None,
        last_block: int | None = None,
        grid_size: tuple[int, int] | None = None,
        n_prefix_tokens: int | None = None,
        axes: str | None = None,
        input_axes: Axes = None,
        dtype: DType = None,
        multiply_by_inputs: bool = False,
    ) -> None:
        """
        Args:
            forward_func: The model, or a differentiable function from a batch to class scores.
            layer: The modules whose outputs get the bottleneck: a module, its name, a list of
                either, a `ModuleList` or a slice of a `Sequential`. With None, they are found.
            device_ids: This is accepted as in Captum. A `DataParallel` model is run on its first
                device only.
            output: What the model returns: "logits", "probabilities", "sigmoid", "value",
                "similarity", a function from its output to confidences, or "auto".
            model: The network behind `forward_func`, if that is a function which hides it.
            site: Where the bottleneck goes in a block: on the norm of its "attention" (CoIBA's
                default), on the norm of its "mlp", or on the output of the "block" (IBA's default).
            first_block: The first block that gets it, or the first stage of a CNN, counted from 0.
            last_block: The last block that gets it. IBA uses the first block alone.
            grid_size: The first layer's (rows, columns) of patch tokens, if it cannot be found.
            n_prefix_tokens: The number of tokens before the patches, if it cannot be found.
            axes: The order of the layers' axes: "BTD", "TBD", "BDT", "BHWD" or "BDHW". B is the
                batch, T the tokens, D the channels, and H and W are the rows and the columns.
            input_axes: The inputs' layout, such as "BHWC". The maps come back in it.
            dtype: `torch.bfloat16` or `torch.float16` runs the model under autocast.
            multiply_by_inputs: This is accepted because IntegratedGradients has it, and ignored.
        """
        super().__init__(
            forward_func,
            output=output,
            model=model,
            grid_size=grid_size,
            n_prefix_tokens=n_prefix_tokens,
            axes=axes,
            input_axes=input_axes,
            dtype=dtype,
            multiply_by_inputs=multiply_by_inputs,
        )
        self.layer = layer
        self.device_ids = device_ids
        self._placement = Placement(layer, site, first_block, last_block, self._SINGLE_LAYER)
        self._statistics: Statistics | None = None

    def calibrate(
        self: Self,
        images: Any,
        additional_forward_args: Any = None,
        *,
        internal_batch_size: int | None = None,
    ) -> Self:
        """Draw the noise from statistics of your images, and not from each example itself.

        The paper's figures were made in this way. Otherwise it helps only a model that reads colour
        or fine texture wherever they are. A few dozen varied images are enough. They are streamed,
        so memory does not grow with their number.

        Args:
            images: A tensor, or any iterable of images, batches or (batch, label) pairs,
                preprocessed as for the model. They are moved to the model's device.
            additional_forward_args: The model's further arguments, as for a batch of one.
            internal_batch_size: The most rows in one forward pass.

        Returns:
            The explainer itself.
        """
        batches = _batches_of(images, self.input_axes)
        first_batch = next(batches, None)
        if first_batch is None:
            raise ValueError("Calibration needs two images or more, and got none.")
        # The layers are found as in a call that explains the first image.
        first_image = in_users_layout(first_batch[:1], self.input_axes)
        call = Call(
            self._on_models_device(first_image),
            additional_forward_args=additional_forward_args,
            internal_batch_size=internal_batch_size,
        )
        with self._borrowing(call) as (question, plan):
            self._statistics = _measure_statistics(question, plan, chain([first_batch], batches))
        return self

    def save_statistics(self, path: str | os.PathLike[str]) -> None:
        """Write the statistics that were last measured or loaded, atomically, as safetensors."""
        if self._statistics is None:
            raise ValueError("There are no statistics to save yet. Call calibrate(images) first.")
        save_statistics(self._statistics, path)

    def load_statistics(self: Self, path: str | os.PathLike[str]) -> Self:
        """Use saved statistics, and return the explainer.

        Each call checks them against its layers, its input size and the model's weights. If you
        chose no layers, the explainer takes the ones that the file names.
        """
        # Tensors that were made in inference mode could not take part in a backward pass.
        with torch.inference_mode(False):
            self._statistics = load_statistics(path)
        self._plans.clear()
        return self

    def _on_models_device(self, images: Tensor) -> Tensor:
        """Move images to the device of the model's first weight, if it has any."""
        for model in self._models():
            first_weight = next(model.parameters(), None)
            if first_weight is not None:
                return images.to(first_weight.device)
        return images

    def _plan(self, anatomy: Anatomy, question: Question) -> Plan:
        """Plan for the layers that the user chose, or else for those of the user's statistics.

        A file thereby stays usable when a later release finds other layers by default.
        """
        placement = self._placement
        user_chose_layers = placement != Placement(single=self._SINGLE_LAYER)
        if self._statistics is not None and not user_chose_layers:
            layers = self._statistics.layers_among(anatomy.calls)
            suits_method = len(layers) == 1 if self._SINGLE_LAYER else len(layers) > 1
            if suits_method:
                placement = Placement(layers, single=self._SINGLE_LAYER)
        return make_plan(anatomy, question, placement)

    def _prepare(self, images: Tensor) -> None:
        """Find the layers and check the statistics, as the first call on such images would."""
        with self._borrowing(Call(images)) as (question, plan):
            self._check_statistics(question, plan)

    def _check_statistics(self, question: Question, plan: Plan) -> None:
        """Refuse statistics that do not fit the model as it is in this call."""
        if self._statistics is None:
            return
        self._statistics.check_fits(plan)
        if not self._statistics.has_response(_probe_response(question, plan)):
            raise ValueError(_RESPONSE_CHANGED)


def _batches_of(images: Any, axes: Axes) -> Iterator[Tensor]:
    """Yield checked batches from a tensor, a data loader or a data set, with or without labels."""
    is_iterable = hasattr(images, "__getitem__") or hasattr(images, "__iter__")
    if isinstance(images, str) or not is_iterable:
        raise TypeError(
            f"calibrate takes a tensor or an iterable of batches, not a {type(images).__name__}. "
            "For a folder, use a DataLoader or the command `captum-faithful calibrate`."
        )
    items = [images] if isinstance(images, Tensor) else images
    for item in items:
        has_labels = isinstance(item, tuple | list) and len(item) > 0
        batch = item[0] if has_labels else item
        if isinstance(batch, Mapping):
            # Hugging Face's processors keep the images under this key.
            batch = batch.get("pixel_values", batch)
        is_single_image = isinstance(batch, Tensor) and batch.ndim == 3
        if is_single_image:
            batch = batch[None]
        yield image_batch(batch, axes)


def _measure_statistics(question: Question, plan: Plan, batches: Iterable[Tensor]) -> Statistics:
    """Run the model on a stream of images, and return the statistics of the plan's layers."""
    moments = {name: RunningMoments() for name in plan.names}
    for batch in batches:
        if batch.shape[1:] != plan.input_shape:
            raise ValueError(
                f"Calibration images must share one shape, but {tuple(batch.shape[1:])} follows "
                f"{plan.input_shape}. Resize them as you resize the model's inputs."
            )
        # A pass is added only after it has ended, since one that runs out of memory is repeated.
        run_rows = partial(_activations, question, plan, batch)
        for activations in question.runner.chunks.map(run_rows, len(batch)):
            for name, tokens in activations.items():
                moments[name].add(tokens)

    n_images = moments[plan.names[0]].count
    if n_images < 2:
        raise ValueError(f"Calibration needs two images or more for a spread, and got {n_images}.")
    layers = [layer_moments.result() for layer_moments in moments.values()]
    fingerprint, running_fingerprint = fingerprints(plan.image_modules)
    return Statistics(
        names=plan.names,
        layers=layers,
        input_shape=plan.input_shape,
        fingerprint=fingerprint,
        n_images=n_images,
        response=_probe_response(question, plan),
        running_fingerprint=running_fingerprint,
    )


def _activations(question: Question, plan: Plan, batch: Tensor, rows: slice) -> dict[str, Tensor]:
    """Run some rows of a batch, and return each layer's (rows, tokens, channels) by its name."""
    activations = {}

    def keep(site: Site, output: Tensor) -> None:
        activations[site.name] = site.tokens.to_tokens(output).clone()

    with on_outputs({site.module: partial(keep, site) for site in plan.sites}):
        question.runner.run_other(batch[rows])
    return activations


def _probe_response(question: Question, plan: Plan) -> Tensor | None:
    """Return the last layer's output for a fixed image, (tokens, channels).

    It shows changes that the weights do not, such as an adapter that was switched or scaled. It is
    None if the model takes further arguments, since they may differ in every call.
    """
    if question.runner.arguments:
        return None
    image = probe_images(plan.input_shape)[:1]
    modules = [site.module for site in plan.sites]
    outputs = outputs_of(question.runner.run_other, modules, image, seed=0)
    # A layer that never ran has a scalar in the place of its output. The fit will report it.
    if any(output.ndim == 0 for output in outputs):
        return None
    return plan.sites[-1].tokens.to_tokens(outputs[-1])[0]
