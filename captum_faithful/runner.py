"""Running any method of the table on a loaded model, with one kind of result."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from captum_coiba.calibrated import CalibratedLayers
from captum_common.attributions import soft_map, summed_map
from captum_common.classifier import Classifier
from captum_common.explainer import DropIn
from captum_common.panels import Row

from .methods import Variant
from .models import LoadedModel
from .statistics_cache import StatisticsCache


@dataclass(frozen=True)
class Outcome:
    """One image, explained."""

    map: Tensor  # (H, W), raw
    target: int
    row: Row


class Runner:
    """An explainer with its options. Each option goes to whichever call takes it."""

    def __init__(
        self, variant: Variant, model: LoadedModel, statistics: Path | None = None
    ) -> None:
        self.variant, self.model = variant, model
        factory = variant.method.load()
        accepted = inspect.signature(factory).parameters
        known = {"output": model.output, **model._preprocessing.normalisation._asdict()}
        construction = {k: v for k, v in {**known, **variant.options}.items() if k in accepted}
        self._options = {k: v for k, v in variant.options.items() if k not in accepted}
        self.explainer: Any = factory(model.module, **construction)
        self._output = construction.get("output", model.output)
        if "target" in self._options:
            raise ValueError("The target is not an option of a method. Use --target.")
        # Checked here, since `calibrate` never reaches the call that takes these options.
        if isinstance(self.explainer, DropIn):
            own = inspect.signature(self.explainer.attribute).parameters
            foreign = {key: value for key, value in self._options.items() if key not in own}
            self.explainer._check_foreign(foreign)
        self._cache = None
        self.takes_statistics = isinstance(self.explainer, CalibratedLayers)
        if self.takes_statistics:
            if statistics is None:
                self._cache = StatisticsCache(self.explainer, model, construction)
            else:
                self.explainer.load_statistics(statistics)

    def run(self, image: Tensor, target: int | None, **wishes: Any) -> Outcome:
        """Explain one image, (1, C, H, W). A wish, such as a seed, goes to methods that take it."""
        accepted = inspect.signature(self.explainer.attribute).parameters
        options = {key: value for key, value in wishes.items() if key in accepted} | self._options
        if not hasattr(self.explainer, "explain"):
            return self._measured(image, target, options)
        record = self.explainer.explain(image, target=target, **options)
        if self._cache is not None:
            self._cache.keep()
        # MHE repeats its map in every channel, while a bottleneck shares its bits among them.
        channels = record.attribution[0]
        raw = channels.sum(0) if self.takes_statistics else channels[0]
        return Outcome(raw, int(record.target[0]), record._row(0))

    def _measured(self, image: Tensor, target: int | None, options: dict[str, Any]) -> Outcome:
        """For a method that returns only a map, measure the confidences here."""
        model = Classifier(self.model.module, image, output=self._output, batch_size=1)
        with model.session():
            clean = model.score_clean()
        column = int(model.targets(target, clean)[0])
        attribution = self.explainer.attribute(image, target=column, **options)
        summed = summed_map(attribution, 1, image.shape[2:]).to(image.device)
        soft = soft_map(summed, "positive")
        with model.session():
            explained = model.score_masked(lambda _: soft, model.examples)
        row = Row(
            self.explainer.get_name(),
            heat=soft[0],
            mask=soft[0],
            evidence=summed[0],
            evidence_title="Raw values\npositive (red), negative (blue)",
            confidence=float(clean[0, column].sigmoid()),
            explained_confidence=float(explained[0, column].sigmoid()),
        )
        repeated = attribution.ndim == 4 and torch.equal(attribution[0, 0], attribution[0, -1])
        return Outcome(attribution[0, 0].detach() if repeated else summed[0, 0], column, row)
