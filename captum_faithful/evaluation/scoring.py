"""The metrics by name, each brought to one number per map and, for some, a row of parts."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import captum_metrics as metrics
from captum_common.seeding import seeded_globally
from captum_metrics._explainers import mosaic, rank_correlation, share_in_quarter
from captum_metrics._inputs import Shared

from ..datasets.samples import Corners
from ..models.loaded import LoadedModel
from ..names import labelled, parse_options
from .metric_table import METRICS, MetricRow

_OURS_TO_SET = (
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


class MetricResult(NamedTuple):
    value: float  # NaN where the metric is not defined
    parts: Sequence[float] = ()  # a curve's points, or PNN's terms
    levels: Sequence[float | str] = ()  # what each part stands for


class Batch(NamedTuple):
    """What some maps are judged against."""

    model: LoadedModel
    forward: Shared | Callable[[Tensor], Any]
    images: Tensor
    targets: list[int]
    boxes: Sequence[Callable[[], Sequence[Corners]]]


class Again(NamedTuple):
    """For the metrics that run the method once more."""

    explain: Callable[..., Tensor]  # (images, other_seed=False) -> their maps of the targets
    companions: Callable[[int], Tensor]  # three images of other classes than this
    quarters: Sequence[int]  # each image's own, in a mosaic


@dataclass(frozen=True)
class Metric:
    """A metric with options, written `deletion` or `deletion:protocol=mhe`."""

    name: str
    options: Mapping[str, Any]
    row: MetricRow

    @property
    def label(self) -> str:
        return labelled(self.name, self.options)

    @property
    def needs_method(self) -> bool:
        return self.row.needs == "method"

    def score(self, batch: Batch, maps: Tensor) -> list[MetricResult]:
        """Of maps (B, 1, H, W)."""
        row = self.row
        if callable(row.function):
            return _results(_users_scores(partial(row.function, **self.options), batch, maps))
        function = getattr(metrics, row.function)
        if row.needs is None:
            return _results(function(maps, **self.options))
        if row.needs == "boxes":
            regions = [torch.tensor(own(), dtype=torch.float64).view(-1, 4) for own in batch.boxes]
            return _results(function(maps, regions, **self.options))
        options = self._model_options(batch)
        result = function(batch.forward, batch.images, maps, target=batch.targets, **options)
        if isinstance(result, metrics.Curve):
            return _results(result.area, result.confidences, result.fractions.tolist())
        if isinstance(result, metrics.PNNParts):
            return _results(result.pnn, torch.stack(result, 1), result._fields)
        if result.ndim == 1:
            return _results(result)
        key = "fills" if "fills" in _parameters(self.name) else "levels"
        levels = options.get(key) or _parameters(self.name)[key].default
        levels = levels or metrics.sensitivity_n_levels(maps.shape[2:])
        # A mean of whichever levels are defined could not be compared with another map's.
        return _results(result.mean(1), result, list(levels))

    def score_method(self, batch: Batch, maps: Tensor, again: Again) -> list[MetricResult]:
        if self.name == "seed_agreement":
            return _results(rank_correlation(maps, again.explain(batch.images, other_seed=True)))
        each = zip(batch.images.split(1), batch.targets, again.quarters, strict=True)
        mosaics = [mosaic(torch.cat([x, again.companions(own)]), at) for x, own, at in each]
        found = again.explain(torch.cat(mosaics))
        return _results(share_in_quarter(found, torch.tensor(again.quarters)))

    def _model_options(self, batch: Batch) -> dict[str, Any]:
        normalisation = batch.model._preprocessing.normalisation
        options = {"output": batch.model.output, "dtype": batch.model.dtype, **self.options}
        if options.get("baselines") == "black":
            batch.model._preprocessing.check_linear("baselines=black")
            options["baselines"] = normalisation.apply(torch.zeros_like(batch.images[:1]))
        for key in {"levels", "fills"} & options.keys():
            if isinstance(options[key], int | float | str):
                options[key] = [options[key]]
        if self.name == "road":
            options.setdefault("std", normalisation.std)
        return options


def _users_scores(function: Callable[..., Any], batch: Batch, maps: Tensor) -> Tensor:
    """One number for a whole batch is an error, after which the images are scored one by one."""
    model, images = batch.model, batch.images.clone()
    target = torch.tensor(batch.targets, device=images.device)
    with seeded_globally(0), model._plain_scores():
        found = function(model.module, images, maps.to(images, copy=True), target=target)
    scores = torch.as_tensor(found).detach().cpu().double().flatten()
    if len(scores) != len(images):
        raise ValueError(
            f"The metric gave {len(scores)} numbers, and must give one for each image."
        )
    return scores


def _results(
    values: Tensor, parts: Tensor | None = None, levels: Sequence[float | str] = ()
) -> list[MetricResult]:
    rows = values[:, None] if parts is None else torch.cat([values[:, None], parts], 1)
    return [MetricResult(value, own, levels) for value, *own in rows.tolist()]


def parse_metric(text: str) -> Metric:
    wanted, _, written = text.partition(":")
    name = wanted.lower().replace("-", "_")
    if name not in METRICS:
        raise ValueError(
            f"evaluate has no metric {wanted!r}. Choose from: {', '.join(METRICS)}. In Python, "
            "register_metric adds your own."
        )
    options = parse_options(name, written)
    if callable(METRICS[name].function):
        return Metric(name, options, METRICS[name])
    if options and METRICS[name].needs == "method":
        raise ValueError(f"{name} takes no options in an evaluation.")
    own = [key for key in _parameters(name) if key not in _OURS_TO_SET]
    for key, value in options.items():
        if key not in own:
            raise ValueError(f"{name} has no option {key!r}. Its options are: {', '.join(own)}.")
        if key == "baselines" and value != "black" and not isinstance(value, int | float):
            raise ValueError(f"{name}'s baselines must be a number or black, not {value!r}.")
    return Metric(name, options, METRICS[name])


def check_options(metric: Metric, model: LoadedModel) -> None:
    """Score a made-up map with a stand-in for the model, so that a bad option shows at once."""
    image = model._preprocessing.blank(torch.device("cpu"))
    ramp = torch.linspace(0, 1, math.prod(image.shape[2:])).view(1, 1, *image.shape[2:])
    batch = Batch(model, lambda x: x.new_zeros(len(x), 2), image, [0], [lambda: [(0, 0, 1, 1)]])
    takes_output = {"output": "logits"} if "output" in _parameters(metric.name) else {}
    Metric(metric.name, {**metric.options, **takes_output}, metric.row).score(batch, ramp)


@cache
def _parameters(name: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(metrics, name)).parameters
