"""`evaluate`: methods by metrics by images, into a file that the same call resumes."""

import os
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from captum_common.checks import check_flag, check_integer
from captum_common.warnings import RunWarning, warn

from ..datasets import Dataset
from ..methods.runner import statistics_files
from ..methods.variants import Variant, parse_variant
from ..models.loaded import LoadedModel
from .planning import (
    Methods,
    choose_controls,
    choose_metrics,
    choose_variants,
    listed,
    loaded,
    make_plan,
    opened,
)
from .results import Results, find_label, read_results
from .store import Store, writing
from .working import Running, Wanted, complete


def evaluate(
    dataset: str | os.PathLike[str] | Dataset | Any,
    model: str | LoadedModel,
    methods: Methods | None = None,
    metrics: str | Sequence[str] | None = None,
    *,
    out: str | os.PathLike[str],
    limit: int | None = None,
    controls: bool | None = None,
    seed: int = 0,
    target: str | int = "predicted",
    mask_classes: bool = True,
    statistics: str | os.PathLike[str] | None = None,
    retry: bool = False,
    redo: str | Sequence[str] = (),
    drop: str | Sequence[str] = (),
    ray: bool | str = False,
    workers: int | None = None,
    threads: int | None = None,
    batch_size: int = 8,
    decoders: int | None = None,
    show_progress: bool = True,
) -> Results:
    """Score every method by every metric on every image. Work that `out` holds is not done again.

    An image, a map or a score that fails is recorded with its cause, and the run goes on.

    Args:
        dataset: A data set's folder, or what `read_dataset` made of it; or a PyTorch `Dataset` of
            images or (image, label) pairs. Its PIL images are preprocessed, and its float tensors
            are taken as the model's input.
        model: A name for `load_model`, or what that returned.
        methods: Names from the table, with any options: "mhe:preset=paper". None is those in `out`.
            Or a dict from names to factories, as for `register_method`.
        metrics: Names of metrics, with any options: "deletion:protocol=mhe". None is those in
            `out`; at first, `relevance_gain`, the confidence metrics, `pnn`, `deletion`,
            `insertion`, and localisation if there are boxes.
        out: The folder of `results.sqlite`.
        limit: The size of a seeded sample. A larger one contains a smaller. None is all.
        controls: Add the maps that never ask the model: random, centre, edges and, beside `dis`
            or `pnn`, everything. None adds them wherever `relevance_gain` is scored.
        seed: Of the sample, and of every map.
        target: Explain the "predicted" class, the "true" one, or in every image the column of
            this name or number.
        mask_classes: On ImageNet-A and -R, hide the other 800 classes from the model.
        statistics: A file from `calibrate`, for the variants of CoIBA or of IBA.
        retry: Try again what has failed.
        redo: Methods or metrics in `out` whose results are made again, as after a fix.
        drop: Methods or metrics to take out of `out`.
        ray: True starts Ray on this machine; an address joins a cluster.
        workers: Ray's actors. None is one per GPU, or else one per four CPUs.
        threads: PyTorch's threads in each worker.
        batch_size: Images that are explained, scored and committed together.
        decoders: Processes that decode images ahead. None is some beside a GPU on Linux, or else 0.
        show_progress: Show a bar with the time left.

    Returns:
        Everything in `out`, from earlier calls too.

    Raises:
        ValueError: If `out` has another configuration or another writer, or an option is wrong.

    Examples:
        >>> results = evaluate("imagenet", "vit-base", ["coiba", "generic"], out="run", limit=100)
        >>> results.scores("coiba", "insertion").mean()
    """
    check_flag("controls", controls is None or controls)
    if limit is not None:
        check_integer("limit", limit)
    running = Running(retry, ray, workers, threads, batch_size, decoders, show_progress)
    load = cache(partial(loaded, model, bool(ray)))  # which is slow, and so comes after the checks
    dataset, named = opened(dataset, load), {} if methods is None else choose_variants(methods)
    chosen = None if metrics is None else choose_metrics(metrics, dataset)

    def variant_of(label: str) -> Variant:
        return named.get(label) or parse_variant(label)

    with writing(Path(out), "evaluation") as store:
        dropped, redone = (_labels_in(store, given) for given in (drop, redo))
        store.clear(redone, dropped)
        labels = [
            *(store.methods if methods is None else named),
            *(m for m in redone if m in store.methods),
        ]
        chosen = chosen or choose_metrics(list(store.metrics), dataset)
        if not set(labels) - set(dropped):
            raise ValueError("Name at least one method, such as --method mhe.")
        labels = [
            x
            for x in dict.fromkeys([*labels, *choose_controls(controls, chosen)])
            if x not in dropped
        ]
        chosen = [metric for metric in chosen if metric.label not in dropped]
        plan = make_plan(dataset, load(), chosen, target, mask_classes, seed)
        items, files = plan.items[:limit], statistics_files(map(variant_of, labels), statistics)
        wanted = Wanted(items, {item.name: labels for item in items}, variant_of, files)
        complete(store, plan, wanted, running)
    return warn_of_failures(read_results(out))


def _labels_in(store: Store, given: str | Sequence[str]) -> list[str]:
    known = [*store.methods, *store.metrics]
    return [known[find_label(text, known)] for text in listed(given)]


def warn_of_failures(results: Results) -> Results:
    if failures := results.failures:
        n_failed = len({failure.image for failure in failures})
        message = (
            f"{n_failed} of {len(results.images)} images have failures, such as "
            f"{failures[0].image}: {failures[0].message} The report lists them, and --retry tries "
            "them again."
        )
        warn(RunWarning(message))
    return results
