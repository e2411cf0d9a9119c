"""Measuring statistics over a stream of images.

Images to calibrate on when there are none: "dead leaves", whose statistics resemble photos'.

An explainer's memory: where its bottlenecks go, and the statistics of those layers.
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
from captum_common.layers.placement import Anatomy, Layers, Placement, Site
from captum_common.layers.responses import outputs_of
from captum_common.layers.tracing import on_outputs, probe_images
from captum_common.normalisation import PerChannel, configured_normalisation, make_normalisation
from captum_common.plotting import first_to_last
from captum_common.question import Question
from captum_common.score.classes import Output
from captum_common.seeding import make_generator
from captum_common.storage import fingerprints
from captum_common.warnings import CalibrationWarning, warn

from .replay import Plan, make_plan
from .statistics import RunningMoments, Statistics, load_statistics, save_statistics

N_IMAGES = 32
_N_DISCS = 300
_RADII = (0.02, 0.5)  # of the image's longer side


def dead_leaves(shape: Sequence[int], batch_size: int) -> Iterator[Tensor]:
    """Batches of fixed images in [0, 1], of shape (n, C, H, W)."""
    for seeds in torch.arange(N_IMAGES).split(batch_size):
        yield torch.stack([_one_image(shape, make_generator(seed)) for seed in seeds.tolist()])


def _one_image(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    n_channels, height, width = shape

    def uniform(*size: int) -> Tensor:
        return torch.rand(size, generator=generator)

    # A density of r^-2 gives detail at every scale, as in a photo.
    smallest, largest = _RADII
    radii = max(height, width) / torch.lerp(
        torch.tensor(1 / smallest), torch.tensor(1 / largest), uniform(_N_DISCS)
    )
    centres = uniform(_N_DISCS, 2) * torch.tensor([height, width])
    # Muted colours: mostly brightness, a cast for the whole image, and a little hue per disc.
    cast = 0.3 * (uniform(1, n_channels) - 0.5)
    hues = 0.25 * (uniform(_N_DISCS, n_channels) - 0.5)
    colours = 0.1 + 0.75 * uniform(_N_DISCS, 1) + cast + hues
    rows, columns = torch.arange(height)[:, None], torch.arange(width)
    topmost = torch.zeros(height, width, dtype=torch.long)
    for disc, ((y, x), radius) in enumerate(zip(centres.tolist(), radii.tolist(), strict=True)):
        topmost.masked_fill_((rows - y) ** 2 + (columns - x) ** 2 < radius**2, disc)
    grain = 0.08 * (uniform(1, height, width) - 0.5)
    return (colours[topmost].permute(2, 0, 1) + grain).clamp(0, 1)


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
    question: Question, plan: Plan, batches: Iterable[Tensor], *, synthetic: bool = False
) -> Statistics:
    moments = {name: RunningMoments() for name in plan.names}

    def tokens_of(batch: Tensor, rows: slice) -> dict[str, Tensor]:
        """Only a pass that ends counts, since one that runs out of memory is repeated."""
        seen: dict[str, Tensor] = {}
        with on_outputs({site.module: partial(_keep, seen, site) for site in plan.sites}):
            question.runner.run_other(batch[rows])
        return seen

    for batch in batches:
        if batch.shape[1:] != plan.input_shape:
            raise ValueError(
                f"Calibration images must share one shape, but {tuple(batch.shape[1:])} follows "
                f"{plan.input_shape}. Resize them as you resize the model's inputs."
            )
        for seen in question.runner.chunks.map(partial(tokens_of, batch), len(batch)):
            for name, tokens in seen.items():
                moments[name].add(tokens)
    n_images = moments[plan.names[0]].count
    if n_images < 2:
        raise ValueError(f"Calibration needs two images or more for a spread, and got {n_images}.")
    layers = [running.result() for running in moments.values()]
    (weights, running), response = fingerprints(plan.image_modules), respond(question, plan)
    return Statistics(
        plan.names, layers, plan.input_shape, weights, n_images, synthetic, response, running
    )


def respond(question: Question, plan: Plan) -> Tensor | None:
    """The last layer's tokens for a fixed image, which show what the weights do not: an adapter
    that was switched or scaled. None with further arguments, which may differ in every call."""
    if question.runner.arguments:
        return None
    probe = probe_images(plan.input_shape)[:1]
    outputs = outputs_of(
        question.runner.run_other, [site.module for site in plan.sites], probe, seed=0
    )
    ran = all(output.ndim for output in outputs)  # if not, the fit names the missing layer
    return plan.sites[-1].tokens.to_tokens(outputs[-1])[0] if ran else None


def _keep(seen: dict[str, Tensor], site: Site, output: Tensor) -> None:
    seen[site.name] = site.tokens.to_tokens(output).clone()


Self = TypeVar("Self", bound="CalibratedLayers")
_FIRST_ARGUMENTS = (
    " The first example's additional_forward_args were used, and will serve all later calls: if "
    "they affect these layers, do calibrate, with typical ones."
)
_CHANGED = (
    "The model answers otherwise than when these statistics were measured, though its weights are "
    "the same. If an adapter was switched, scaled or disabled, calibrate again."
)


class CalibratedLayers(LayerExplainer[Plan]):
    """Holds a plan and statistics for each input shape."""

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
                either, a `ModuleList` or a slice of a `Sequential`. None finds them.
            device_ids: As in Captum. A `DataParallel` model is run on its first device only.
            output: What the model returns: "logits", "probabilities", "sigmoid", "value",
                "similarity", a function from its output to confidences, or "auto".
            model: The network behind `forward_func`, if that is a function which hides it.
            site: Where in a block: on the norm of its "attention" (CoIBA's default), on the norm
                of its "mlp", or on the output of the "block" (IBA's default).
            first_block: The first block, or stage of a CNN, counted from 0.
            last_block: The last, inclusive. IBA uses the first alone.
            grid_size: The first layer's (rows, columns) of patch tokens, if it cannot be found.
            n_prefix_tokens: The number of tokens before the patches, if it cannot be found.
            axes: The layers' axis order: "BTD", "TBD", "BDT", "BHWD" or "BDHW".
            mean: With `std`, how your inputs are normalised. Only self-calibration uses them.
                They default to the model's own configuration, or else to ImageNet's.
            std: See `mean`.
            input_axes: The inputs' layout, such as "BHWC". The maps come back in it.
            dtype: `torch.bfloat16` or `torch.float16` runs the model under autocast.
            multiply_by_inputs: Taken as IntegratedGradients takes it, and ignored.
        """
        hints: dict[str, Any] = {"grid_size": grid_size, "n_prefix_tokens": n_prefix_tokens}
        super().__init__(
            forward_func,
            output=output,
            model=model,
            axes=axes,
            input_axes=input_axes,
            dtype=dtype,
            multiply_by_inputs=multiply_by_inputs,
            **hints,
        )
        self.layer, self.device_ids = layer, device_ids
        self._placement = Placement(layer, site, first_block, last_block, self._SINGLE_LAYER)
        self._mean, self._std = mean, std
        self._given: Statistics | None = None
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
        batches = batches_of(images, self.input_axes)
        first = next(batches, None)
        if first is None:
            raise ValueError("Calibration needs two images or more, and got none.")
        weights = (weight for model in self._models() for weight in model.parameters())
        sample = in_users_layout(first[:1], self.input_axes).to(next(weights, first).device)
        call = Call(
            sample,
            additional_forward_args=additional_forward_args,
            internal_batch_size=internal_batch_size,
        )
        with self._borrowing(call) as (question, plan):
            self._given = self._latest = measure(question, plan, chain([first], batches))
        return self

    def save_statistics(self, path: str | os.PathLike[str]) -> None:
        """Write the statistics that were last made, loaded or used, atomically, as safetensors."""
        if self._latest is None:
            raise ValueError("There are no statistics to save yet. Call calibrate(images) first.")
        save_statistics(self._latest, path)

    def load_statistics(self: Self, path: str | os.PathLike[str]) -> Self:
        """Use saved statistics, and return the explainer.

        Each call checks them against its layers, its input size and the model's weights. If you
        chose no layers, it takes theirs.
        """
        with torch.inference_mode(False):
            self._given = self._latest = load_statistics(path)
        self._plans.clear()
        return self

    def _plan(self, anatomy: Anatomy, question: Question) -> Plan:
        placement = self._placement
        # So a file stays usable when a later release finds other layers by default.
        if self._given is not None and placement == Placement(single=placement.single):
            own = self._given.layers_among(anatomy.calls)
            if own and (len(own) == 1) == placement.single:
                placement = Placement(own, single=placement.single)
        return make_plan(anatomy, question, placement)

    def _prepare(self, images: Tensor) -> None:
        with self._borrowing(Call(images)) as (question, plan):
            self._statistics(question, plan)

    def _statistics(self, question: Question, plan: Plan) -> Statistics:
        response = respond(question, plan)
        if self._given is not None:
            self._given.check_fits(plan)
            if not self._given.has_response(response):
                raise ValueError(_CHANGED)
            return self._given
        known = self._synthetic.get(plan.input_shape)
        fits = known and known.names == plan.names and known.has_weights_of(plan)
        if known is None or not (fits and known.has_response(response)):
            known = self._synthetic[plan.input_shape] = self._calibrate_itself(question, plan)
        self._latest = known
        return known

    def _calibrate_itself(self, question: Question, plan: Plan) -> Statistics:
        used = set(plan.image_modules)
        configured = configured_normalisation(
            [m for m in question.runner.models if used & {*m.modules()}]
        )
        normalisation = make_normalisation(self._mean, self._std, configured)
        images = dead_leaves(plan.input_shape, question.runner.chunks.size)
        statistics = measure(question, plan, map(normalisation.apply, images), synthetic=True)
        message = (
            f"{self.get_name()} calibrated itself on {N_IMAGES} synthetic images with "
            f"mean {normalisation.mean} and std {normalisation.std}, at the layers "
            f"{first_to_last(plan.names)}. For inputs that are unlike photos, call calibrate()."
        )
        warn(
            CalibrationWarning(message + _FIRST_ARGUMENTS if question.runner.arguments else message)
        )
        return statistics
