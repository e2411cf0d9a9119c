"""Running any method of the table on a loaded model, with one kind of result."""

import dataclasses
import inspect
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from captum_coiba.calibrated import CalibratedLayers
from captum_common.arguments import rows_per_pass
from captum_common.attributions import summed_map
from captum_common.explainer import DropIn
from captum_common.layer_explainer import LayerExplainer
from captum_common.seeding import seeded_globally

from .methods import Variant
from .models import LoadedModel
from .statistics_cache import StatisticsCache


class Outcome(NamedTuple):
    """One image, explained."""

    map: Tensor  # (h, w), raw
    record: Any  # from the method's `explain`, if it has one

    @property
    def diagnostics(self) -> dict[str, float]:
        """The record's numbers, but for those that are the same for every method."""
        fields = vars(self.record) if dataclasses.is_dataclass(self.record) else {}
        return {
            name: float(value)
            for name, value in fields.items()
            if isinstance(value, Tensor)
            and value.ndim == 1
            and name not in ("target", "confidence")
        }


def statistics_files(
    variants: Iterable[Variant], statistics: str | os.PathLike[str] | None
) -> dict[str, Path]:
    """By label, for the variants that are given the user's file."""
    if statistics is None:
        return {}
    kinds = ((variant.label, variant.method.load()) for variant in variants)
    takers = {
        label: k for label, k in kinds if isinstance(k, type) and issubclass(k, CalibratedLayers)
    }
    if len(set(takers.values())) != 1:
        raise ValueError("--statistics is for --method coiba or iba, one at a time.")
    return dict.fromkeys(takers, Path(statistics).absolute())


class _ModelReached(BaseException):
    """Not an Exception, so that no handler in the method takes it for a failure."""


class Runner:
    """An explainer with its options. Each option goes to whichever call takes it."""

    def __init__(
        self, variant: Variant, model: LoadedModel, statistics: Path | None = None
    ) -> None:
        self.variant, self.model = variant, model
        known = {"output": model.output, "mean": model.mean, "std": model.std}
        construction, self._options = variant.split_options(**known)
        self.explainer: Any = variant.method.load()(model.module, **construction)
        if not hasattr(self.explainer, "attribute"):
            raise TypeError(f"{variant.name} must give an explainer with an attribute() method.")
        self.output = construction.get("output", model.output)
        if "target" in self._options:
            raise ValueError("The target is not an option of a method. Use --target.")
        self._accepted = inspect.signature(self.explainer.attribute).parameters
        self._is_ours = isinstance(self.explainer, DropIn)
        if self._is_ours:  # checked here, since `calibrate` never reaches the call that takes them
            foreign = {k: v for k, v in self._options.items() if k not in self._accepted}
            self.explainer._check_foreign(foreign)
        self.display_name = self.explainer.get_name() if self._is_ours else variant.name
        self._cache = None
        self.takes_statistics = isinstance(self.explainer, CalibratedLayers)
        if self.takes_statistics:
            if statistics is None:
                self._cache = StatisticsCache(self.explainer, model, construction)
            else:
                self.explainer.load_statistics(statistics)

    def prepare(self) -> None:
        """Find layers and calibrate, and have the options checked, without making a map."""
        blank = self.model._preprocessing.blank(self.model.device)
        if isinstance(self.explainer, CalibratedLayers | LayerExplainer):
            self.explainer._prepare(blank)
        if self._cache is not None:
            self._cache.keep()

        def stop(*_: Any) -> None:
            raise _ModelReached

        with suppress(_ModelReached), self.model.module.register_forward_pre_hook(stop):
            self.run(blank, 0, seed=0)

    def run(self, image: Tensor, target: int, seed: int, **wishes: Any) -> Outcome:
        """Explain one image, (1, C, H, W). A wish goes to the methods that take it."""
        wishes |= {"seed": seed, "internal_batch_size": rows_per_pass(image, None)}
        options = {k: v for k, v in wishes.items() if k in self._accepted} | self._options
        record = None
        if not self._is_ours:
            with seeded_globally(seed), self._plain_scores():
                given = image.clone().requires_grad_()
                attribution = self.explainer.attribute(given, target=target, **options)
        elif hasattr(self.explainer, "explain"):
            record = self.explainer.explain(image, target=target, **options)
            attribution = record.attribution
        else:
            attribution = self.explainer.attribute(image, target=target, **options)
        if self._cache is not None:
            self._cache.keep()
        return Outcome(self._one_channel(attribution), record)

    def _one_channel(self, attribution: Any) -> Tensor:
        """Most methods repeat a map in every channel; a bottleneck shares its bits among them."""
        summed = summed_map(attribution, 1)[0, 0]
        if isinstance(attribution, Tensor) and attribution.ndim == 4 and not self.takes_statistics:
            first = attribution[0, 0].detach()
            return first.to(summed) if all(map(first.equal, attribution[0, 1:])) else summed
        return summed

    @contextmanager
    def _plain_scores(self) -> Iterator[None]:
        """Captum's methods take neither a Hugging Face output nor one column for two classes."""

        def as_tensor(_: nn.Module, arguments: Any, raw: Any) -> Tensor:
            return self.model._reader.scores(raw, len(arguments[0]))

        with self.model.module.register_forward_hook(as_tensor):
            yield
