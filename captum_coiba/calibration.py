"""This module calibrates an explainer: it measures the statistics of the bottleneck's layers.

The statistics come from the user's images or from a saved file. Without either, the explainer
calibrates itself on synthetic images. Every call checks that the statistics still fit the model.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from captum_common.arguments import Call, DType
from captum_common.batch import Axes, image_batch, in_users_layout
from captum_common.layers.explainer import LayerExplainer
from captum_common.layers.placement import Layers, Placement
from captum_common.layers.responses import outputs_of
from captum_common.layers.tokens import Anatomy, Site
from captum_common.layers.tracing import on_outputs, probe_images
from captum_common.normalisation import PerChannel, configured_normalisation, make_normalisation
from captum_common.plotting import first_to_last
from captum_common.question import Question
from captum_common.score.classes import Output
from captum_common.seeding import make_generator
from captum_common.storage import fingerprints
from captum_common.warnings import CalibrationWarning, warn

from .plan import Plan, make_plan
from .statistics import RunningMoments, Statistics, load_statistics, save_statistics

Self = TypeVar("Self", bound="CalibratedLayers")

# Self-calibration uses so many synthetic images, each of which costs one forward pass.
_N_SYNTHETIC_IMAGES = 32
# A synthetic image is a pile of so many discs, whose radii are these shares of its longer side.
_N_DISCS = 300
_SMALLEST_RADIUS = 0.02
_LARGEST_RADIUS = 0.5

_FIRST_ARGUMENTS_USED = (
    " The first example's additional_forward_args were used, and will serve all later calls: if "
    "they affect these layers, do calibrate, with typical ones."
)
_RESPONSE_CHANGED = (
    "The model answers otherwise than when these statistics were measured, though its weights are "
    "the same. If an adapter was switched, scaled or disabled, calibrate again."
)


class CalibratedLayers(LayerExplainer[Plan]):
    """This base of CoIBA and IBA remembers their layers, and the statistics of those layers."""

    # A subclass says whether its bottleneck is at one layer, as IBA's is, or at many.
    _SINGLE_LAYER: ClassVar[bool]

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
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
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
            mean: The mean by which your inputs were normalised. Only self-calibration uses it. It
                defaults to the model's own configuration, or else to ImageNet's.
            std: The standard deviation that goes with `mean`.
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
        self._mean = mean
        self._std = std
        # Statistics that the user has measured or loaded take precedence over synthetic ones,
        # which are kept for each input shape. The latest of either kind are what gets saved.
        self._from_user: Statistics | None = None
        self._synthetic: dict[tuple[int, ...], Statistics] = {}
        self._latest: Statistics | None = None

    def calibrate(
        self: Self,
        images: Any,
        additional_forward_args: Any = None,
        *,
        internal_batch_size: int | None = None,
    ) -> Self:
        """Measure the layers' statistics on your images, in place of synthetic ones.

        This is for inputs that are unlike photos; for photos it gains nothing. A few dozen images
        are enough. They are streamed, so memory does not grow with their number.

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
            self._from_user = _measure_statistics(question, plan, chain([first_batch], batches))
            self._latest = self._from_user
        return self

    def save_statistics(self, path: str | os.PathLike[str]) -> None:
        """Write the statistics that were last made, loaded or used, atomically, as safetensors."""
        if self._latest is None:
            raise ValueError("There are no statistics to save yet. Call calibrate(images) first.")
        save_statistics(self._latest, path)

    def load_statistics(self: Self, path: str | os.PathLike[str]) -> Self:
        """Use saved statistics, and return the explainer.

        Each call checks them against its layers, its input size and the model's weights. If you
        chose no layers, the explainer takes the ones that the file names.
        """
        # Tensors that were made in inference mode could not take part in a backward pass.
        with torch.inference_mode(False):
            self._from_user = load_statistics(path)
        self._latest = self._from_user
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
        if self._from_user is not None and not user_chose_layers:
            layers = self._from_user.layers_among(anatomy.calls)
            suits_method = len(layers) == 1 if self._SINGLE_LAYER else len(layers) > 1
            if suits_method:
                placement = Placement(layers, single=self._SINGLE_LAYER)
        return make_plan(anatomy, question, placement)

    def _prepare(self, images: Tensor) -> None:
        """Find the layers and their statistics, as the first call on such images would."""
        with self._borrowing(Call(images)) as (question, plan):
            self._statistics(question, plan)

    def _statistics(self, question: Question, plan: Plan) -> Statistics:
        """Return statistics that fit the model as it is in this call.

        The user's are refused if they do not fit, and synthetic ones are measured again.
        """
        response = _probe_response(question, plan)
        if self._from_user is not None:
            self._from_user.check_fits(plan)
            if not self._from_user.has_response(response):
                raise ValueError(_RESPONSE_CHANGED)
            return self._from_user

        statistics = self._synthetic.get(plan.input_shape)
        if statistics is None or not _is_up_to_date(statistics, plan, response):
            statistics = self._calibrate_itself(question, plan)
            self._synthetic[plan.input_shape] = statistics
        self._latest = statistics
        return statistics

    def _calibrate_itself(self, question: Question, plan: Plan) -> Statistics:
        """Measure the statistics on synthetic images, and warn the user of it."""
        runner = question.runner
        image_modules = set(plan.image_modules)
        image_models = [
            model for model in runner.models if not image_modules.isdisjoint(model.modules())
        ]
        configured = configured_normalisation(image_models)
        normalisation = make_normalisation(self._mean, self._std, configured)
        batches = map(normalisation.apply, _synthetic_batches(plan.input_shape, runner.chunks.size))
        statistics = _measure_statistics(question, plan, batches, synthetic=True)
        message = (
            f"{self.get_name()} calibrated itself on {_N_SYNTHETIC_IMAGES} synthetic images with "
            f"mean {normalisation.mean} and std {normalisation.std}, at the layers "
            f"{first_to_last(plan.names)}. For inputs that are unlike photos, call calibrate()."
        )
        if runner.arguments:
            message += _FIRST_ARGUMENTS_USED
        warn(CalibrationWarning(message))
        return statistics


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


def _measure_statistics(
    question: Question, plan: Plan, batches: Iterable[Tensor], *, synthetic: bool = False
) -> Statistics:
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
        synthetic=synthetic,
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


def _is_up_to_date(statistics: Statistics, plan: Plan, response: Tensor | None) -> bool:
    """Tell whether statistics are for these layers, these weights and this response."""
    return (
        statistics.names == plan.names
        and statistics.has_weights_of(plan)
        and statistics.has_response(response)
    )


def _synthetic_batches(shape: Sequence[int], batch_size: int) -> Iterator[Tensor]:
    """Yield the fixed synthetic images, in batches of shape (n, C, H, W)."""
    for seeds in torch.arange(_N_SYNTHETIC_IMAGES).split(batch_size):
        yield torch.stack([_dead_leaves(shape, make_generator(seed)) for seed in seeds.tolist()])


def _dead_leaves(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Return an image of overlapping discs, (C, H, W), with values in [0, 1].

    This is the "dead leaves" model of images, whose statistics resemble those of photos.
    """
    n_channels, height, width = shape

    def uniform(*size: int) -> Tensor:
        return torch.rand(size, generator=generator)

    # With 1 / radius uniform, the radii have a density of radius ** -2. That gives detail at every
    # scale, as a photo has.
    inverse_radii = torch.lerp(
        torch.tensor(1 / _SMALLEST_RADIUS), torch.tensor(1 / _LARGEST_RADIUS), uniform(_N_DISCS)
    )
    radii = max(height, width) / inverse_radii
    centres = uniform(_N_DISCS, 2) * torch.tensor([height, width])

    # The colours are muted. Discs differ mostly in brightness, and only a little in hue.
    image_tint = 0.3 * (uniform(1, n_channels) - 0.5)
    hues = 0.25 * (uniform(_N_DISCS, n_channels) - 0.5)
    brightness = 0.1 + 0.75 * uniform(_N_DISCS, 1)
    colours = brightness + image_tint + hues

    rows = torch.arange(height)[:, None]
    columns = torch.arange(width)
    topmost_disc = torch.zeros(height, width, dtype=torch.long)
    for disc, radius in enumerate(radii.tolist()):
        centre_row, centre_column = centres[disc].tolist()
        is_inside = (rows - centre_row) ** 2 + (columns - centre_column) ** 2 < radius**2
        topmost_disc.masked_fill_(is_inside, disc)
    grain = 0.08 * (uniform(1, height, width) - 0.5)
    return (colours[topmost_disc].permute(2, 0, 1) + grain).clamp(0, 1)
