"""This module calls any metric in `metric_table`, and returns its scores as `MetricResult`s.

The metrics differ in what they take and in what they return. Here each gives one number for each
map, its score. Some also give the "parts" that the score summarises, such as the points of a curve.
Each part has a "level" that says what it stands for, such as the share of deleted pixels.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

import captum_metrics
from captum_common.seeding import seeded_globally
from captum_metrics._explainers import mosaic, rank_correlation, share_in_quarter
from captum_metrics._inputs import SharedModel
from captum_metrics._removal import IMAGE_FILLS

from ..datasets.samples import Corners
from ..models.loaded import LoadedModel
from ..names import make_label, parse_options
from .metric_table import METRICS, MetricRow

# The evaluation fills in these arguments of a metric, so the user cannot give them as options.
_NOT_OPTIONS = (
    "forward_func",
    "inputs",
    "attributions",
    "regions",
    "target",
    "image_size",
    "output",
    "input_axes",
    "dtype",
)
# These options are lists, but the user may write a single value.
_LIST_OPTIONS = ("levels", "fills")


class MetricResult(NamedTuple):
    """This is the score of one map by one metric.

    Attributes:
        value: The score, or NaN if the metric is not defined for this map.
        parts: The numbers that the score summarises, such as a curve's points or PNN's terms.
        levels: What each part stands for, such as the share of the pixels that was deleted.
    """

    value: float
    parts: Sequence[float] = ()
    levels: Sequence[float | str] = ()


class ScoringBatch(NamedTuple):
    """A scoring batch holds all that a metric needs to know of some images, beside their maps.

    Attributes:
        model: The model that was explained.
        forward_func: What a built-in metric gets in place of the model. It carries the outputs
            that several metrics need, so that those are computed once.
        images: The model's inputs, (B, C, H, W).
        targets: The class that was explained in each image.
        box_getters: For each image, a function that returns its boxes. It raises an error if they
            cannot be placed, so that only the metrics which need boxes fail.
    """

    model: LoadedModel
    forward_func: SharedModel
    images: Tensor
    targets: list[int]
    box_getters: Sequence[Callable[[], Sequence[Corners]]]


class Explain(Protocol):
    """This function runs a method once more, for the metrics that need further maps from it."""

    def __call__(self, images: Tensor, seed_offset: int = 0) -> Tensor:
        """Return the maps, (B, 1, H, W), of the batch's targets in these images."""


@dataclass(frozen=True)
class Metric:
    """A metric is a row of the table with the user's options, as in `deletion:protocol=mhe`."""

    name: str
    options: Mapping[str, Any]
    row: MetricRow

    @property
    def label(self) -> str:
        """Results and reports call the metric by this text."""
        return make_label(self.name, self.options)

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.row.function, str)

    @property
    def needs_method(self) -> bool:
        """Such a metric runs the method again, and so stored maps are not enough for it."""
        return self.row.needs == "method"

    def score(self, batch: ScoringBatch, maps: Tensor) -> list[MetricResult]:
        """Return a result for each of the maps, which are (B, 1, H, W).

        A metric that `needs_method` is computed by `score_seed_agreement` or `score_class_contrast`
        instead.
        """
        if callable(self.row.function):
            return self._score_with_user_function(self.row.function, batch, maps)
        function = getattr(captum_metrics, self.row.function)
        if self.row.needs == "model":
            return self._score_with_model(function, batch, maps)
        if self.row.needs == "boxes":
            boxes = [get_boxes() for get_boxes in batch.box_getters]
            regions = [torch.tensor(corners, dtype=torch.float64).view(-1, 4) for corners in boxes]
            return _as_results(function(maps, regions, **self.options))
        return _as_results(function(maps, **self.options))

    def _score_with_user_function(
        self, function: Callable[..., Any], batch: ScoringBatch, maps: Tensor
    ) -> list[MetricResult]:
        # The function gets copies, since it may write to them.
        images = batch.images.clone()
        maps = maps.to(images, copy=True)
        target = torch.tensor(batch.targets, device=images.device)
        with seeded_globally(0), batch.model._plain_scores():
            returned = function(batch.model.module, images, maps, target=target, **self.options)
        scores = torch.as_tensor(returned).detach().cpu().double().flatten()
        if len(scores) != len(images):
            # The worker then tries the images one by one, so a function for one image works too.
            raise ValueError(
                f"The metric gave {len(scores)} numbers, and must give one for each image."
            )
        return _as_results(scores)

    def _score_with_model(
        self, function: Callable[..., Any], batch: ScoringBatch, maps: Tensor
    ) -> list[MetricResult]:
        options = self._options_for_model(batch)
        returned = function(batch.forward_func, batch.images, maps, target=batch.targets, **options)
        if isinstance(returned, captum_metrics.Curve):
            return _as_results(returned.area, returned.confidences, returned.fractions.tolist())
        if isinstance(returned, captum_metrics.PNNParts):
            return _as_results(returned.pnn, torch.stack(returned, dim=1), returned._fields)
        if returned.ndim == 1:
            return _as_results(returned)
        # There is a score for each level. If one is NaN then so is the mean, because a mean of
        # the other levels could not be compared with another map's.
        return _as_results(returned.mean(1), returned, self._levels(options, maps.shape[2:]))

    def _options_for_model(self, batch: ScoringBatch) -> dict[str, Any]:
        """Return the function's keywords: the user's options, over defaults from the model."""
        model = batch.model
        normalisation = model._preprocessing.normalisation
        options = {"output": model.output, "dtype": model.dtype, **self.options}
        if options.get("baselines") == "black":
            model._preprocessing.check_linear("baselines=black")
            options["baselines"] = normalisation.apply(torch.zeros_like(batch.images[:1]))
        for key in _LIST_OPTIONS:
            if isinstance(options.get(key), int | float | str):
                options[key] = [options[key]]
        if self.name == "road":
            options.setdefault("std", normalisation.std)
        return options

    def _levels(self, options: Mapping[str, Any], image_size: Sequence[int]) -> list[float | str]:
        """Return what each column stands for, in a metric that returns (B, levels) scores."""
        parameters = _parameters_of(self.name)
        # `relevance_gain` has a column for each way of filling in removed pixels.
        if "fills" in parameters:
            return list(options.get("fills") or IMAGE_FILLS)
        levels = options.get("levels") or parameters["levels"].default
        if levels is None:  # The default of sensitivity-n depends on the size of the image.
            levels = captum_metrics.sensitivity_n_levels(image_size)
        return list(levels)


def parse_metric(text: str) -> Metric:
    """Return the metric that is written as `name:options`, and check the options' names."""
    spelling, _, options_text = text.partition(":")
    name = spelling.lower().replace("-", "_")
    if name not in METRICS:
        raise ValueError(
            f"evaluate has no metric {spelling!r}. Choose from: {', '.join(METRICS)}. In Python, "
            "register_metric adds your own."
        )
    metric = Metric(name, parse_options(name, options_text), METRICS[name])
    if callable(metric.row.function):
        _check_user_function(metric, metric.row.function)
    else:
        _check_option_names(metric)
    return metric


def score_seed_agreement(batch: ScoringBatch, maps: Tensor, explain: Explain) -> list[MetricResult]:
    """Return the rank correlation of each map with the one that the next seed gives."""
    second_maps = explain(batch.images, seed_offset=1)
    return _as_results(rank_correlation(maps, second_maps))


def score_class_contrast(
    batch: ScoringBatch, explain: Explain, companions: Sequence[Tensor], quarters: Sequence[int]
) -> list[MetricResult]:
    """Put each image into a 2x2 mosaic, and return the share of the mosaic's map on that image.

    Args:
        batch: The images, and their targets.
        explain: The method.
        companions: For each image, three images of other classes, (3, C, H, W).
        quarters: For each image, its place in the mosaic, from 0 to 3.
    """
    mosaics = []
    for image, others, quarter in zip(batch.images.split(1), companions, quarters, strict=True):
        mosaics.append(mosaic(torch.cat([image, others]), quarter))
    mosaic_maps = explain(torch.cat(mosaics))
    return _as_results(share_in_quarter(mosaic_maps, torch.tensor(quarters)))


def _check_option_names(metric: Metric) -> None:
    name = metric.name
    if metric.options and metric.needs_method:
        raise ValueError(f"{name} takes no options in an evaluation.")
    allowed = [key for key in _parameters_of(name) if key not in _NOT_OPTIONS]
    for key, value in metric.options.items():
        if key not in allowed:
            raise ValueError(
                f"{name} has no option {key!r}. Its options are: {', '.join(allowed)}."
            )
        if key == "baselines" and value != "black" and not isinstance(value, int | float):
            raise ValueError(f"{name}'s baselines must be a number or black, not {value!r}.")


def _check_user_function(metric: Metric, function: Callable[..., Any]) -> None:
    """Refuse a call that could only fail, before any time is spent on the maps."""
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        signature.bind("model", "inputs", "attributions", target="target", **metric.options)
    except TypeError as error:
        raise ValueError(
            f"The metric {metric.label} cannot be called: {error}. Its function must take "
            "(model, inputs, attributions, target), and each option as a keyword."
        ) from None


def _as_results(
    values: Tensor, parts: Tensor | None = None, levels: Sequence[float | str] = ()
) -> list[MetricResult]:
    """Return a result for each image, from its value, (B,), and any parts, (B, levels)."""
    table = values[:, None]
    if parts is not None:  # Joining them first saves a second copy from the GPU to the CPU.
        table = torch.cat([table, parts], dim=1)
    return [MetricResult(row[0], row[1:], levels) for row in table.tolist()]


@cache
def _parameters_of(name: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(captum_metrics, name)).parameters
