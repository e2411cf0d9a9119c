"""The metrics by name, each brought to one number per map and, for some, a row of parts."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

import captum_metrics as metrics
from captum_metrics._explainers import mosaic, rank_correlation, share_in_quarter

from ..datasets.boxes import Corners
from ..models.loading import LoadedModel
from ..options import labelled, parse_options
from .metric_table import METRICS

_OURS_TO_SET = (
    "forward_func",
    "inputs",
    "attributions",
    "regions",
    "target",
    "image_size",
    "output",
)


class MetricResult(NamedTuple):
    value: float  # NaN where the metric is not defined
    parts: Sequence[float] = ()  # a curve's points, or PNN's terms
    levels: Sequence[float | str] = ()  # what each part stands for


class Batch(NamedTuple):
    """What a map is judged against."""

    model: LoadedModel
    forward: Callable[[Tensor], Any]
    image: Tensor
    target: int
    boxes: Callable[[], Sequence[Corners]]


class Again(NamedTuple):
    """For the metrics that run the method once more."""

    explain: Callable[..., Tensor]  # (image, other_seed=False) -> its map of the target
    companions: Callable[[], Tensor]  # three images of other classes
    quarter: int  # the image's own, in a mosaic


@dataclass(frozen=True)
class Metric:
    """A metric with options, written `deletion` or `deletion:protocol=mhe`."""

    name: str
    options: Mapping[str, Any]

    @property
    def label(self) -> str:
        return labelled(self.name, self.options)

    @property
    def needs_method(self) -> bool:
        return METRICS[self.name].needs == "method"

    def score(self, batch: Batch, maps: Tensor) -> MetricResult:
        """Of one map, (1, 1, H, W)."""
        row = METRICS[self.name]
        function = getattr(metrics, row.function)
        if row.needs is None:
            return MetricResult(float(function(maps, **self.options)))
        if row.needs == "boxes":
            regions = [torch.tensor(batch.boxes(), dtype=torch.float64).view(-1, 4)]
            return MetricResult(float(function(maps, regions, **self.options)))
        options = self._model_options(batch)
        result = function(batch.forward, batch.image, maps, target=batch.target, **options)
        if isinstance(result, metrics.Curve):
            return MetricResult(
                float(result.area), result.confidences[0].tolist(), result.fractions.tolist()
            )
        if isinstance(result, metrics.PNNParts):
            return MetricResult(float(result.pnn), [float(part) for part in result], result._fields)
        if result.ndim == 1:
            return MetricResult(float(result))
        key = "fills" if "fills" in _parameters(self.name) else "levels"
        levels = options.get(key) or _parameters(self.name)[key].default
        levels = levels or metrics.sensitivity_n_levels(maps.shape[2:])
        return MetricResult(float(result.nanmean()), result[0].tolist(), list(levels))

    def score_method(self, batch: Batch, maps: Tensor, again: Again) -> MetricResult:
        if self.name == "seed_agreement":
            other = again.explain(batch.image, other_seed=True)
            return MetricResult(float(rank_correlation(maps, other)))
        four = mosaic(torch.cat([batch.image, again.companions()]), again.quarter)
        return MetricResult(
            float(share_in_quarter(again.explain(four), torch.tensor([again.quarter])))
        )

    def _model_options(self, batch: Batch) -> dict[str, Any]:
        normalisation = batch.model._preprocessing.normalisation
        options = {"output": batch.model.output, **self.options}
        if options.get("baselines") == "black":
            options["baselines"] = normalisation.apply(torch.zeros_like(batch.image))
        for key in {"levels", "fills"} & options.keys():
            if isinstance(options[key], int | float | str):
                options[key] = [options[key]]
        if self.name == "road":
            options.setdefault("std", normalisation.std)
        return options


def parse_metric(text: str) -> Metric:
    wanted, _, written = text.partition(":")
    name = wanted.lower().replace("-", "_")
    if name not in METRICS:
        raise ValueError(f"evaluate has no metric {wanted!r}. Choose from: {', '.join(METRICS)}.")
    options = parse_options(name, written)
    if options and METRICS[name].needs == "method":
        raise ValueError(f"{name} takes no options in an evaluation.")
    own = [key for key in _parameters(name) if key not in _OURS_TO_SET]
    for key, value in options.items():
        if key not in own:
            raise ValueError(f"{name} has no option {key!r}. Its options are: {', '.join(own)}.")
        if key == "baselines" and value != "black" and not isinstance(value, int | float):
            raise ValueError(f"{name}'s baselines must be a number or black, not {value!r}.")
    return Metric(name, options)


def check_options(metric: Metric, model: LoadedModel) -> None:
    """Score a made-up map with a stand-in for the model, so that a bad option shows at once."""
    image = model._preprocessing.blank(torch.device("cpu"))
    ramp = torch.linspace(0, 1, math.prod(image.shape[2:])).view(1, 1, *image.shape[2:])
    batch = Batch(model, lambda x: x.new_zeros(len(x), 2), image, 0, lambda: [(0, 0, 1, 1)])
    takes_output = {"output": "logits"} if "output" in _parameters(metric.name) else {}
    Metric(metric.name, {**metric.options, **takes_output}).score(batch, ramp)


@cache
def _parameters(name: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(metrics, name)).parameters
