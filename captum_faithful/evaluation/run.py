"""`evaluate`: methods by metrics by images, into a file that the same call resumes."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from tqdm.auto import tqdm

from captum_common.checks import check_choice, check_flag, check_integer
from captum_common.notices import warn

from ..datasets import Dataset, read_dataset
from ..methods.runner import statistics_files
from ..methods.variants import parse_variant
from ..models.loading import LoadedModel, load_model
from .configuration import (
    check_agreement,
    check_methods,
    describe,
    device_name,
    environment,
    statistics_digests,
)
from .decoding import Decoder, decoded_ahead, default_decoders
from .messages import ImageResult, ImageWork, Item
from .planning import Methods, choose_controls, choose_metrics, choose_variants, make_setup
from .problems import tell_new_warnings
from .ray_workers import available_resources, connected_to_ray, work_on_ray
from .results import Results, read_results
from .selection import shuffled_items
from .staleness import changed_images, forget
from .store import Store, writing
from .worker import Setup, Worker

_COMPANIONS = 32  # images, among which a mosaic looks for three other classes
Tasks = Callable[[Sequence[Item]], list[ImageWork]]
Work = Callable[[Sequence[Sequence[Item]], Tasks], Iterator[list[ImageResult]]]


def evaluate(
    dataset: str | os.PathLike[str] | Dataset,
    model: str | LoadedModel,
    methods: Methods | None = None,
    metrics: str | Sequence[str] | None = None,
    *,
    out: str | os.PathLike[str],
    limit: int | None = None,
    controls: bool | None = None,
    seed: int = 0,
    target: Literal["predicted", "true"] = "predicted",
    mask_classes: bool = True,
    statistics: str | os.PathLike[str] | None = None,
    retry: bool = False,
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
        dataset: A data set's folder, or what `read_dataset` made of it.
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
        target: Explain the "predicted" class or the "true" one.
        mask_classes: On ImageNet-A and -R, hide the other 800 classes from the model.
        statistics: A file from `calibrate`, for the variants of CoIBA or of IBA.
        retry: Try again what has failed.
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
    check_choice("target", target, ("predicted", "true"))
    check_flag("mask_classes", mask_classes)
    check_flag("controls", controls is None or controls)
    check_integer("seed", seed, minimum=0)
    check_integer("batch_size", batch_size)
    check_integer("decoders", decoders or 0, minimum=0)
    for name, count in {"limit": limit, "workers": workers, "threads": threads}.items():
        if count is not None:
            check_integer(name, count)
    if workers and not ray:
        raise ValueError("workers are Ray's actors: pass --ray as well, or leave --workers out.")
    if not isinstance(model, str | LoadedModel):
        raise TypeError("model must be a name or a LoadedModel. For a network, use load_model(it).")
    dataset = dataset if isinstance(dataset, Dataset) else read_dataset(dataset)
    named = {} if methods is None else choose_variants(methods)
    chosen = None if metrics is None else choose_metrics(metrics, dataset)
    with writing(Path(out)) as store:
        labels = list(store.methods if methods is None else named)
        if not labels:
            raise ValueError("Name at least one method, such as --method mhe.")
        chosen = chosen or choose_metrics(list(store.metrics), dataset)
        labels = list(dict.fromkeys([*labels, *choose_controls(controls, chosen)]))
        if isinstance(model, str):
            model = replace(load_model(model, device="cpu" if ray else "auto"), _keeps_to_cpu=False)
        setup, notes = make_setup(dataset, model, chosen, target == "true", mask_classes, seed)
        everything = shuffled_items(dataset, seed, setup.explains_labels)
        items = everything[:limit]
        names, scores = [item.name for item in items], [metric.label for metric in chosen]
        # A method whose maps are all stored is not needed, unless a metric runs it again.
        again = any(metric.needs_method for metric in chosen)
        changed = changed_images(store, setup, everything)
        lacking = [x for x in labels if again or changed or store.lacks_maps(x, names, retry)]
        variants = [named.get(label) or parse_variant(label) for label in lacking]
        files = statistics_files((named.get(x) or parse_variant(x) for x in labels), statistics)
        companions = [item.sample.path for item in everything[:_COMPANIONS]]
        setup = replace(setup, variants=variants, statistics=files, companions=companions)
        settings = describe(setup, dataset, notes, store)
        digests = statistics_digests([*lacking, *files], files)
        check_agreement(store, settings, digests, everything)
        check_methods(store, setup)
        with _working(setup, ray, workers, threads, decoders) as (work, hardware):
            forget(store, changed)
            store.begin(settings, environment(**hardware), digests, scores, names)
            missing = partial(store.missing, methods=labels, metrics=scores, retry=retry)
            _work_through(items, batch_size, missing, store, work, show_progress)
    results = read_results(out)
    if failures := results.failures:
        warn(
            f"{len({failure.image for failure in failures})} of {len(results.images)} images have "
            f"failures, such as {failures[0].image}: {failures[0].message} The report lists them, "
            "and --retry tries them again."
        )
    return results


def _work_through(
    items: Sequence[Item],
    batch_size: int,
    missing: Callable[[str], dict[str, list[str]]],
    store: Store,
    work: Work,
    show_progress: bool,
) -> None:
    def tasks(batch: Sequence[Item]) -> list[ImageWork]:
        return [store.task(item, missing(item.name)) for item in batch]

    # Fixed slices, so that an image has the same batch mates however the run was broken or shared.
    slices = (items[start : start + batch_size] for start in range(0, len(items), batch_size))
    batches = [left for own in slices if (left := [item for item in own if missing(item.name)])]
    counts: dict[str, Any] = {"total": len(items), "initial": len(items) - sum(map(len, batches))}
    n_failed, told = 0, set[str]()
    with tqdm(**counts, unit="image", smoothing=0.1, disable=not show_progress) as bar:
        for batch in work(batches, tasks):
            store.commit(batch)
            tell_new_warnings(batch, told)
            n_failed += sum(any(p.kind == "error" for p in done.problems) for done in batch)
            if n_failed:
                bar.set_postfix(failed=n_failed, refresh=False)
            bar.update(len(batch))


def _work_here(
    worker: Worker, decoder: Decoder, decoders: int, batches: Sequence[Sequence[Item]], tasks: Tasks
) -> Iterator[list[ImageResult]]:
    return map(worker.work, map(tasks, batches), decoded_ahead(batches, decoder, decoders))


@contextmanager
def _working(
    setup: Setup, ray: bool | str, workers: int | None, threads: int | None, decoders: int | None
) -> Iterator[tuple[Work, dict[str, Any]]]:
    """A function that works on batches, and the hardware that it uses."""
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(threads or before)
        worker = Worker(setup)  # also with Ray, so that a bad option is refused before it starts
        if not ray:
            hardware = {"device": device_name(setup.model.device), "threads": threads or before}
            ahead = default_decoders(setup.model.device) if decoders is None else decoders
            yield partial(_work_here, worker, setup.decoder, ahead), hardware
            return
    finally:
        torch.set_num_threads(before)
    address = ray if isinstance(ray, str) else "local"
    with connected_to_ray(address, workers and workers * (threads or 1)) as cluster:
        resources = available_resources(cluster, workers, threads, setup.model._keeps_to_cpu)
        yield (
            lambda batches, tasks: work_on_ray(cluster, setup, resources, map(tasks, batches)),
            {"device": "Ray", **resources._asdict()},
        )
