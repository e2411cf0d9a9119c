"""Running any method of the table on a loaded model, with one kind of result.

Keeping self-calibration in the user's cache folder, so that only the first command pays.
"""

import dataclasses
import hashlib
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from platformdirs import user_cache_path
from torch import Tensor

from captum_coiba.calibration import CalibratedLayers
from captum_common.checks import to_host
from captum_common.maps import summed_map
from captum_common.runner import Chunks, default_rows_per_pass
from captum_common.seeding import seeded_globally
from captum_common.storage import product_digest, weights_digest
from captum_common.warnings import CalibrationWarning, warn

from ..models.loaded import LoadedModel
from .table import BUILT_IN, Method, Variant


def cached_path(model: LoadedModel, *details: Any) -> Path:
    """Return a place for what depends on this product's code, this model and the details."""
    folder = Path(os.environ.get("CAPTUM_FAITHFUL_CACHE") or user_cache_path("captum-faithful"))
    fed = model.size, model.mean, model.std, model.dtype, model.output
    key = product_digest(), model.name, weights_digest(model.module), fed, details
    return folder / hashlib.sha256(repr(key).encode(errors="replace")).hexdigest()[:32]


class StatisticsCache:
    """Loads what an earlier command left; `keep` saves what this one has made."""

    def __init__(
        self, explainer: CalibratedLayers, model: LoadedModel, options: Mapping[str, Any]
    ) -> None:
        self._explainer = explainer
        place = cached_path(model, type(explainer).__name__, options)
        self._path = place.with_suffix(".safetensors")
        self._done = self._path.is_file()
        if self._done:
            try:
                explainer.load_statistics(self._path)
            except (OSError, ValueError):
                warn(
                    CalibrationWarning(
                        f"The cached statistics in {self._path} are damaged, and are made again."
                    )
                )
                self._path.unlink(missing_ok=True)
                self._done = False

    def keep(self) -> None:
        if not self._done:
            self._done = True
            try:
                self._explainer.save_statistics(self._path)
            except (OSError, ValueError) as error:
                warn(
                    CalibrationWarning(
                        f"The statistics could not be cached ({error}). Set CAPTUM_FAITHFUL_CACHE."
                    )
                )


_OF_EVERY_METHOD = ("target", "confidence")


class Maps(NamedTuple):
    """One image, explained."""

    map: Tensor  # (h, w), raw
    record: Any  # of its whole batch, from the method's `explain`, if it has one
    diagnostics: dict[str, float]  # the record's numbers, but for those that every method has


def statistics_files(
    variants: Iterable[Variant], statistics: str | os.PathLike[str] | None
) -> dict[str, Path]:
    """By label, for the variants that are given the user's file."""
    if statistics is None:
        return {}
    kinds = ((variant.label, variant.method.load()) for variant in variants)
    takers = {label: kind for label, kind in kinds if "statistics" in _row_of(kind).needs}
    if len(set(takers.values())) != 1:
        raise ValueError("--statistics is for --method coiba or iba, one at a time.")
    return dict.fromkeys(takers, Path(statistics).absolute())


class _ModelReached(BaseException):
    """Not an Exception, so that no handler in the method takes it for a failure."""


def _mean_channel(maps: Tensor) -> Tensor:
    """Exactly the first channel where all are the same."""
    return maps[:, :1] + (maps - maps[:, :1]).mean(1, keepdim=True)


def _row_of(kind: Any) -> Method:
    """For a user's method, the row of the class of ours that it is built on, if there is one."""
    ours = (row for row in BUILT_IN.values() if row.ours and isinstance(kind, type))
    foreign = Method(kind, needs=("gradients",), ours=False, shares_channels=True)
    return next((row for row in ours if issubclass(kind, cast(type, row.load()))), foreign)


class MethodRunner:
    """An explainer with its options. Each option goes to whichever call takes it."""

    def __init__(
        self, variant: Variant, model: LoadedModel, statistics: Path | None = None
    ) -> None:
        self.variant, self.model, self.row = variant, model, variant.method
        if getattr(model.module, "is_black_box", False) and self.row.needs:
            raise ValueError(
                f"{variant.name} looks inside a model, and {model.name} shows only its output. "
                "Choose a black-box method, such as mhe or rise."
            )
        if getattr(model.module, "one_at_a_time", False) and "layers" in self.row.needs:
            raise ValueError(
                f"{variant.name} needs whole batches inside the model, and {model.name} runs one "
                "image at a time. Choose a black-box method, such as mhe or rise."
            )
        known = {"output": model.output, "mean": model.mean, "std": model.std}
        construction, self._options = variant.split_options(**known)
        self.explainer: Any = variant.method.load()(model.module, **construction)
        if not hasattr(self.explainer, "attribute"):
            raise TypeError(f"{variant.name} must give an explainer with an attribute() method.")
        self.takes_batches = self.row.batches or getattr(self.explainer, "takes_batches", False)
        if self.row.constructor is None:  # a user's method declares what it takes by naming it
            takes = tuple(inspect.signature(self.explainer.attribute).parameters)
            self.row = dataclasses.replace(_row_of(type(self.explainer)), takes=takes)
        self.output = construction.get("output", model.output)
        if "target" in self._options:
            raise ValueError("The target is not an option of a method. Use --target.")
        if self.row.ours:  # checked here, since `calibrate` never reaches the call that takes them
            self.explainer._check_foreign(self._options)
            if "dtype" not in construction:
                self.explainer.dtype = self.explainer.dtype or model.dtype
        self.display_name = self.explainer.get_name() if self.row.ours else variant.name
        self._cache = None
        if "statistics" in self.row.needs:
            if statistics is not None:
                self.explainer.load_statistics(statistics)
            elif variant.method.constructor is not None:  # a user's factory may set anything up
                self._cache = StatisticsCache(self.explainer, model, construction)

    def prepare(self) -> None:
        """Find layers and calibrate, and have the options checked, without making a map."""
        blank = self.model._preprocessing.blank(self.model.device)
        if "layers" in self.row.needs:
            self.explainer._prepare(blank)
        if self._cache is not None:
            self._cache.keep()

        def stop(*_: Any) -> None:
            raise _ModelReached

        with suppress(_ModelReached), self.model.module.register_forward_pre_hook(stop):
            self.run(blank, 0, seed=0)

    def run(self, image: Tensor, target: int, seed: int, **options: bool) -> Maps:
        """Explain one image, (1, C, H, W)."""
        return self.run_batch(image, [target], seed, **options)[0]

    def run_batch(
        self,
        images: Tensor,
        targets: list[int],
        seed: int,
        *,
        own_grid: bool = False,
        show_progress: bool = False,
        other_seed: bool = False,
    ) -> list[Maps]:
        """Several images only if it `takes_batches`. With `own_grid`, maps are not upsampled."""
        options = self._keywords(seed, own_grid, show_progress)
        if other_seed and options.get("seed") is not None:  # also one that the variant names
            options["seed"] += 1
        record = None
        if self.row.record:
            record = self.explainer.explain(images, target=targets, **options)
            attribution = record._own_map() if own_grid else record.attribution
        elif self.row.ours:
            attribution = self.explainer.attribute(images, target=targets, **options)
        else:
            attribution = self._run_foreign(images, targets, seed + other_seed, options)
        if self._cache is not None:
            self._cache.keep()
        return self._maps(attribution, record, len(images))

    def _run_foreign(
        self, images: Tensor, targets: list[int], seed: int, options: dict[str, Any]
    ) -> Tensor:
        """Others' code gets seeded generators, plain scores, and passes that fit in memory."""
        has_gradients = "gradients" in self.row.needs
        target = targets if len(targets) > 1 else targets[0]

        def attribute(**batch_size: int) -> Tensor:
            given = images.clone().requires_grad_(has_gradients)
            with seeded_globally(seed), self.model._plain_scores():
                return self.explainer.attribute(given, target=target, **batch_size | options)

        if "internal_batch_size" not in self.row.takes or "internal_batch_size" in options:
            return attribute()
        most_rows = default_rows_per_pass(images, gradients=has_gradients)
        chunks = Chunks(most_rows, [self.model.module], (self.variant.label, images.shape[1:]))
        return chunks.fitting(lambda size: attribute(internal_batch_size=size))

    def run_each(self, image: Tensor, targets: Sequence[int], seed: int) -> list[Maps]:
        """With a progress bar, and from one run if the method can."""
        if len(targets) == 1 or not hasattr(self.explainer, "explain_classes"):
            return [self.run(image, target, seed, show_progress=True) for target in targets]
        options = self._keywords(seed, False, True)
        records = self.explainer.explain_classes(image, targets, **options)
        return [self._maps(record.attribution, record, 1)[0] for record in records]

    def _keywords(self, seed: int, own_grid: bool, show_progress: bool) -> dict[str, Any]:
        offers: dict[str, Any] = {"seed": seed}
        offers |= {"show_progress": True} if show_progress else {}
        offers |= {"resolution": "layer"} if own_grid else {}
        return {k: v for k, v in offers.items() if k in self.row.takes} | self._options

    def _maps(self, attribution: Tensor, record: Any, n_images: int) -> list[Maps]:
        one = attribution if self.row.shares_channels else _mean_channel(attribution)
        numbers = {
            name: value
            for name, value in (vars(record) if dataclasses.is_dataclass(record) else {}).items()
            if isinstance(value, Tensor) and value.ndim == 1 and name not in _OF_EVERY_METHOD
        }
        columns = [column.double().tolist() for column in to_host(*numbers.values())]
        return [
            Maps(values[0], record, {n: c[place] for n, c in zip(numbers, columns, strict=True)})
            for place, values in enumerate(summed_map(one, n_images))
        ]
