"""`inspect_model` predicts every image, explains some, tests what recurs, and writes the page."""

import os
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from captum_common.checks import check_integer
from captum_common.score.classes import Classes

from ..datasets import Dataset
from ..evaluation.planning import (
    EvaluationPlan,
    as_dataset,
    as_loaded_model,
    choose_variants,
    make_plan,
)
from ..evaluation.results import Results, read_results
from ..evaluation.run import RunOptions, Workload, complete_results, warn_of_failures
from ..evaluation.store import Store, open_store
from ..methods.runner import MethodRunner
from ..methods.table import DEFAULT_INSPECTION_METHOD, Variant, parse_variant
from ..models.loaded import LoadedModel
from .findings import Finding, strongest_first
from .material import Examiner, Seen, by_class, confusions, seen_in, to_explain
from .page import Survey, write_inspection


@dataclass(frozen=True)
class Inspection:
    """An inspection is what `inspect_model` returns.

    Attributes:
        findings: The confirmed suspects, the strongest first.
        page: The HTML file. `findings.csv` is beside it.
        results: The predictions and the maps.
    """

    findings: Sequence[Finding]
    page: Path
    results: Results


def inspect_model(
    dataset: str | os.PathLike[str] | Dataset | Any,
    model: str | LoadedModel,
    *,
    out: str | os.PathLike[str],
    per_class: int = 12,
    method: str = DEFAULT_INSPECTION_METHOD,
    limit: int | None = None,
    seed: int = 0,
    mask_classes: bool = True,
    retry: bool = False,
    ray: bool | str = False,
    workers: int | None = None,
    threads: int | None = None,
    batch_size: int = 8,
    decoders: int | None = None,
    show_progress: bool = True,
) -> Inspection:
    """Find what a classifier relies on beside the object, such as a watermark or a background.

    The same call resumes. The arguments not listed here are those of `evaluate`.

    Args:
        out: The folder for `inspection.html`, `findings.csv` and `results.sqlite`.
        per_class: The most images of a class to explain. Up to a third are its mistakes.
        method: What makes the maps. The tests need only the model's outputs.
        limit: The size of a seeded sample to predict. None is all.

    Examples:
        >>> for finding in inspect_model("val/", model, out="inspection").findings:
        ...     print(finding)
    """
    check_integer("per_class", per_class, minimum=2)
    if limit is not None:
        check_integer("limit", limit)
    running = RunOptions(retry, ray, workers, threads, batch_size, decoders, show_progress)
    (variant,) = choose_variants([method]).values()
    load = cache(
        partial(as_loaded_model, model, bool(ray))
    )  # after a folder is read, which may be refused
    dataset = as_dataset(dataset, load)
    if not isinstance(load()._score, Classes):
        raise ValueError("An inspection is for classifiers. For values, use explain or evaluate.")
    plan = make_plan(dataset, load(), [], "predicted", mask_classes, seed)
    items = plan.items[:limit]
    if show_progress:
        _announce(plan, variant, len(items), per_class)
    with open_store(Path(out), "inspection") as store:
        complete_results(
            store, plan, Workload(items, {i.name: () for i in items}, parse_variant, {}), running
        )
        seen = seen_in(read_results(out), items)
        explained = to_explain(seen, per_class)
        confused = confusions(seen)
        contrasts = [_against(variant, own[0].label) for _, own in confused]
        groups = [(variant, explained), *zip(contrasts, (own for _, own in confused), strict=True)]
        _explain(store, plan, groups, running)
    results = warn_of_failures(read_results(out))
    if not seen:
        cause = f" {results.failures[0].message}" if results.failures else ""
        raise ValueError(f"No image could be predicted, so there is nothing to inspect.{cause}")
    has_map = {v.label: np.isfinite(results.diagnostics(v.label)["seconds"]) for v, _ in groups}
    explained = [image for image in explained if has_map[variant.label][image.place]]
    examine = Examiner(plan.setup, results, seen, variant.label, {i.place for i in explained})
    classes = tqdm(by_class(seen), "Testing", unit="class", disable=not show_progress)
    examined = {index: found for index in classes if (found := examine(index)) is not None}
    findings = strongest_first([finding for found, _ in examined.values() for finding in found])
    shown = [
        (count, own[0], v.label, [image for image in own if has_map[v.label][image.place]])
        for (count, own), v in zip(confused, contrasts, strict=True)
    ]
    n_tested = {index: count for index, (_, count) in examined.items()}
    survey = Survey(results, variant.label, seen, explained, shown, n_tested)
    return Inspection(findings, write_inspection(survey, findings), results)


def _against(variant: Variant, rival: int) -> Variant:
    """Return a method that explains why the prediction, and not the rival class."""
    able = variant if variant.method.has_explain else parse_variant(DEFAULT_INSPECTION_METHOD)
    return replace(able, options={**able.options, "against": rival})


def _explain(
    store: Store,
    plan: EvaluationPlan,
    groups: Sequence[tuple[Variant, Sequence[Seen]]],
    running: RunOptions,
) -> None:
    variants = {variant.label: variant for variant, _ in groups}
    methods = defaultdict(list)
    items = {image.item.name: image.item for _, images in groups for image in images}
    for variant, images in groups:
        for image in images:
            methods[image.item.name].append(variant.label)
    wanted = Workload([*items.values()], methods, variants.__getitem__, {})
    complete_results(store, plan._replace(checked=True), wanted, running)


def _announce(plan: EvaluationPlan, variant: Variant, n_images: int, per_class: int) -> None:
    """Print how long the inspection will take, judged by one prediction and one map."""
    model = plan.setup.model
    runner = MethodRunner(variant, plan.setup.model)
    n_classes = len({*plan.setup.class_indices.values()}) or len(model.class_names)
    n_maps = min(n_classes * per_class, n_images)
    with (
        warnings.catch_warnings(),
        suppress(ValueError),
    ):  # named in its turn
        warnings.simplefilter("ignore")
        runner.prepare()
        started = time.perf_counter()
        x = plan.setup.read_input(plan.items[0].sample)
        target = plan.setup.predict_class(x)
        predicted = time.perf_counter()
        runner.run(x, target, plan.setup.seed)
        seconds = n_images * (predicted - started) + n_maps * (time.perf_counter() - predicted)
        print(
            f"{model._input_description}\n"
            f"Predicting {n_images} images, and explaining up to {per_class} of each class "
            f"({n_maps} at the most). From the start, that takes about {seconds / 60 + 0.5:.0f} "
            "min in one process. The tests add a few maps' time for each class.",
            file=sys.stderr,
        )
