"""This module runs any method in `table` on a loaded model, and returns a `MethodOutput`.

It hides how the methods differ: which keywords they take, whether they seed themselves, and what
they return.

A variant is a method with the user's options. A record is what a method's `explain` returns: the
maps, with further results such as the number of model queries.
"""

import dataclasses
import inspect
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from torch import Tensor

from captum_common.checks import to_host
from captum_common.maps import summed_map
from captum_common.runner import Chunks, default_rows_per_pass
from captum_common.seeding import seeded_globally

from ..models.loaded import LoadedModel
from .table import BUILT_IN, Method, Variant

# A record has these fields too, but they describe the image and not the method's work.
_NOT_DIAGNOSTICS = ("target", "confidence")


class MethodOutput(NamedTuple):
    """This is what a method gives for one image.

    Attributes:
        map: The unscaled map, (h, w).
        record: The record of the whole batch, or None if the method has no `explain`.
        diagnostics: The record's numbers for this image, such as its count of queries.
    """

    map: Tensor
    record: Any
    diagnostics: dict[str, float]


class MethodRunner:
    """A runner builds a variant's explainer for a model, and calls it with the variant's options.

    Attributes:
        explainer: What the method's factory returned.
        method: The table's row that says how to treat the explainer. If a user's explainer derives
            from one of ours, this is the row of that base class.
        takes_batches: Whether `run_batch` may be given several images.
        output: What the explainer was told that the model returns.
        display_name: The method's name in a figure.
    """

    def __init__(
        self, variant: Variant, model: LoadedModel, statistics: Path | None = None
    ) -> None:
        _check_method_suits_model(variant, model)
        self.variant = variant
        self.model = model
        method = variant.method

        factory_options, self._options = variant.split_options(output=model.output)
        factory = method.load()
        self.explainer: Any = factory(model.module, **factory_options)
        if not hasattr(self.explainer, "attribute"):
            raise TypeError(f"{variant.name} must give an explainer with an attribute() method.")
        if "target" in self._options:
            raise ValueError("The target is not an option of a method. Use --target.")

        self._parameters = set(inspect.signature(self.explainer.attribute).parameters)
        self.method = method if method.is_built_in else _row_for_class(type(self.explainer))
        self.takes_batches = method.takes_batches or getattr(self.explainer, "takes_batches", False)
        self.output = factory_options.get("output", model.output)
        self.display_name = variant.name
        if self.method.is_drop_in:
            self.display_name = self.explainer.get_name()
            # This refuses unknown keywords. `attribute` does so too, but the command `calibrate`
            # never calls `attribute`.
            self.explainer._check_foreign(self._options)
            if "dtype" not in factory_options and self.explainer.dtype is None:
                self.explainer.dtype = model.dtype

        if statistics is not None:
            self.explainer.load_statistics(statistics)

    def prepare(self) -> None:
        """Raise now whatever error would stop the method on every image."""
        self.set_up()
        self.check_options()

    def set_up(self) -> None:
        """Find the layers, so that the first map does not include that time."""
        if "layers" in self.method.needs:
            self.explainer._prepare(self._blank_image())

    def check_options(self) -> None:
        """Refuse a bad option before the real work starts.

        MHE, RISE and Sobol can check their options without the model. Any other method checks them
        only when it is called, so it is started on a blank image, which is an input of zeros.
        """
        is_built_in = self.variant.method.is_built_in
        if is_built_in and not self._options:
            return
        if is_built_in and hasattr(self.explainer, "_check_options"):
            self.explainer._check_options(self._blank_image(), self._options)
        else:
            self._run_until_model_is_called()

    def _run_until_model_is_called(self) -> None:
        """Start an explanation, and end it at its first call of the model, which is not made."""
        has_reached_model = False

        def end_trial(*_: object) -> None:
            nonlocal has_reached_model
            has_reached_model = True
            raise RuntimeError("This trial of the options ends here.")

        with self.model.module.register_forward_pre_hook(end_trial):
            try:
                self.run(self._blank_image(), target=0, seed=0)
            except Exception:
                # A method may wrap our error in one of its own, so the flag tells the two apart.
                if not has_reached_model:
                    raise

    def run(
        self, image: Tensor, target: int, seed: int, *, show_progress: bool = False
    ) -> MethodOutput:
        """Explain one image, (1, C, H, W)."""
        return self.run_batch(image, [target], seed, show_progress=show_progress)[0]

    def run_each(self, image: Tensor, targets: Sequence[int], seed: int) -> list[MethodOutput]:
        """Explain several targets in one image, with a progress bar, and in one go if possible."""
        if len(targets) == 1 or not hasattr(self.explainer, "explain_classes"):
            return [self.run(image, target, seed, show_progress=True) for target in targets]
        keywords = self._keywords(seed, native_resolution=False, show_progress=True)
        records = self.explainer.explain_classes(image, targets, **keywords)
        return [
            self._split_by_image(record.attribution, record, n_images=1)[0] for record in records
        ]

    def run_batch(
        self,
        images: Tensor,
        targets: list[int],
        seed: int,
        *,
        native_resolution: bool = False,
        show_progress: bool = False,
        seed_offset: int = 0,
    ) -> list[MethodOutput]:
        """Explain a batch of images, (B, C, H, W). B must be 1 unless the method `takes_batches`.

        Args:
            images: The model's inputs.
            targets: The class to explain in each image.
            seed: The method's seed, unless the variant has one among its options.
            native_resolution: Whether to leave the maps on the method's own grid, such as a ViT's
                14x14 patches, and not enlarge them. A method without such a grid ignores this.
            show_progress: Whether to show the method's progress bar, if it has one.
            seed_offset: A number to add to whichever seed is used.
        """
        keywords = self._keywords(seed, native_resolution, show_progress)
        if seed_offset and keywords.get("seed") is not None:
            keywords["seed"] += seed_offset
        record = None
        if self.method.has_explain:
            record = self.explainer.explain(images, target=targets, **keywords)
            attribution = record._map_on_grid() if native_resolution else record.attribution
        elif self.method.is_drop_in:
            attribution = self.explainer.attribute(images, target=targets, **keywords)
        else:
            attribution = self._run_plain_explainer(images, targets, seed + seed_offset, keywords)
        return self._split_by_image(attribution, record, len(images))

    def _blank_image(self) -> Tensor:
        return self.model._preprocessing.blank(self.model.device)

    def _keywords(self, seed: int, native_resolution: bool, show_progress: bool) -> dict[str, Any]:
        """Return the variant's options, and those of these settings that the explainer takes."""
        settings: dict[str, Any] = {"seed": seed}
        if show_progress:
            settings["show_progress"] = True
        if native_resolution:
            settings["resolution"] = "layer"
        accepted = {key: value for key, value in settings.items() if key in self._parameters}
        return accepted | self._options

    def _run_plain_explainer(
        self, images: Tensor, targets: list[int], seed: int, keywords: dict[str, Any]
    ) -> Tensor:
        """Run an explainer that lacks our `DropIn` base class, such as one of Captum's.

        It gets seeded global generators, a model that returns a plain tensor, and, if it takes
        one, an `internal_batch_size` that fits in memory.
        """
        needs_gradients = "gradients" in self.method.needs
        target = targets if len(targets) > 1 else targets[0]

        def attribute(**more_keywords: int) -> Tensor:
            inputs = images.clone().requires_grad_(needs_gradients)
            with seeded_globally(seed), self.model._plain_scores():
                return self.explainer.attribute(inputs, target=target, **more_keywords, **keywords)

        if "internal_batch_size" not in self._parameters or "internal_batch_size" in keywords:
            return attribute()
        most_rows = default_rows_per_pass(images, gradients=needs_gradients)
        kind_of_pass = (self.variant.label, images.shape[1:])
        chunks = Chunks(most_rows, [self.model.module], kind_of_pass)
        # `fitting` halves the number of rows and tries again whenever memory runs out.
        return chunks.fitting(lambda n_rows: attribute(internal_batch_size=n_rows))

    def _split_by_image(
        self, attribution: Tensor, record: Any, n_images: int
    ) -> list[MethodOutput]:
        """Return each image's map, reduced to one channel, with that image's diagnostics."""
        if not self.method.sums_channels:  # Each channel repeats the map, so a sum would scale it.
            attribution = _mean_over_channels(attribution)
        diagnostics = _diagnostics_of(record)
        results = []
        for index, image_map in enumerate(summed_map(attribution, n_images)):
            numbers = {name: values[index] for name, values in diagnostics.items()}
            results.append(MethodOutput(image_map[0], record, numbers))
        return results


def statistics_files(
    variants: Iterable[Variant], statistics: str | os.PathLike[str] | None
) -> dict[str, Path]:
    """Return the user's statistics file under the label of each variant that is to load it."""
    if statistics is None:
        return {}
    labels = []
    factories = set()
    for variant in variants:
        factory = variant.method.load()
        if "statistics" in _row_for_class(factory).needs:
            labels.append(variant.label)
            factories.add(factory)
    if len(factories) != 1:
        raise ValueError("--statistics is for --method coiba or iba, one at a time.")
    return dict.fromkeys(labels, Path(statistics).absolute())


def _check_method_suits_model(variant: Variant, model: LoadedModel) -> None:
    needs = variant.method.needs
    if needs and getattr(model.module, "is_black_box", False):
        raise ValueError(
            f"{variant.name} looks inside a model, and {model.name} shows only its output. "
            "Choose a black-box method, such as mhe or rise."
        )
    if "layers" in needs and getattr(model.module, "one_at_a_time", False):
        raise ValueError(
            f"{variant.name} needs whole batches inside the model, and {model.name} runs one "
            "image at a time. Choose a black-box method, such as mhe or rise."
        )


def _row_for_class(explainer_class: Any) -> Method:
    """Return the table's row for the built-in `DropIn` that this class is, or derives from.

    Any other explainer is treated like Captum's Saliency: its input requires gradients, and its
    channels are summed.
    """
    if isinstance(explainer_class, type):
        for row in BUILT_IN.values():
            if row.is_drop_in and issubclass(explainer_class, cast(type, row.load())):
                return row
    return Method(explainer_class, needs=("gradients",), sums_channels=True)


def _mean_over_channels(maps: Tensor) -> Tensor:
    """Return the mean of the channels, without any rounding error if they are all equal."""
    first_channel = maps[:, :1]
    return first_channel + (maps - first_channel).mean(1, keepdim=True)


def _diagnostics_of(record: Any) -> dict[str, list[float]]:
    """Return the fields of a record that hold one number for each image."""
    if not dataclasses.is_dataclass(record):
        return {}
    tensors = {}
    for name, value in vars(record).items():
        is_per_image = isinstance(value, Tensor) and value.ndim == 1
        if is_per_image and name not in _NOT_DIAGNOSTICS:
            tensors[name] = value
    on_host = to_host(*tensors.values())
    return {name: values.double().tolist() for name, values in zip(tensors, on_host, strict=True)}
