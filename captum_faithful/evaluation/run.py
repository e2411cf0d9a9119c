"""`evaluate`: methods by metrics by images, into a file that the same call resumes.

Bringing a results file up to what is wanted, in this process or on Ray.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm

from captum_common.checks import check_flag, check_integer
from captum_common.warnings import RunWarning, warn

from ..datasets import Dataset
from ..methods.runner import statistics_files
from ..methods.table import Variant, parse_variant
from ..models.loaded import LoadedModel
from .batches import (
    Decoder,
    ImageResult,
    ImageWork,
    Item,
    decoded_ahead,
    default_decoders,
    tell_new_warnings,
)
from .configuration import (
    changed_images,
    check_agreement,
    describe,
    device_name,
    environment,
    forget,
    statistics_digests,
)
from .planning import (
    Methods,
    Plan,
    choose_controls,
    choose_metrics,
    choose_variants,
    listed,
    loaded,
    make_plan,
    opened,
)
from .pooling import check_poolable, identities, is_users
from .ray_workers import available_resources, connected_to_ray, work_on_ray
from .results import Results, find_label, read_results
from .store import Store, writing
from .worker import Setup, Worker

Tasks = Callable[[Sequence[Item]], list[ImageWork]]
Work = Callable[[Sequence[Sequence[Item]], Tasks], Iterator[list[ImageResult]]]


@dataclass(frozen=True)
class Running:
    """The options of `evaluate` that change no result."""

    retry: bool
    ray: bool | str
    workers: int | None
    threads: int | None
    batch_size: int
    decoders: int | None
    show_progress: bool

    def __post_init__(self) -> None:
        check_integer("batch_size", self.batch_size)
        check_integer("decoders", self.decoders or 0, minimum=0)
        for name, count in {"workers": self.workers, "threads": self.threads}.items():
            if count is not None:
                check_integer(name, count)
        if self.workers and not self.ray:
            raise ValueError(
                "workers are Ray's actors: pass --ray as well, or leave --workers out."
            )


class Wanted(NamedTuple):
    """An image for which no method is wanted is only predicted."""

    items: Sequence[Item]
    methods: Mapping[str, Sequence[str]]  # by the image's name
    variant_of: Callable[[str], Variant]
    statistics: Mapping[str, Path]


def complete(store: Store, plan: Plan, wanted: Wanted, running: Running) -> None:
    metrics, retry = plan.setup.metrics, running.retry
    names, scores = [item.name for item in wanted.items], [metric.label for metric in metrics]
    changed = {} if plan.checked else changed_images(store, plan.setup, plan.items)
    labels = [*dict.fromkeys(label for own in wanted.methods.values() for label in own)]
    known = store.identities()
    software = environment()
    versions = software["versions"]

    def is_needed(label: str) -> bool:
        """Tell whether a method has maps to make, is run again by a metric, or has changed."""
        if changed or any(metric.needs_method for metric in metrics):
            return True
        if is_users(known.get(label)):
            with suppress(ImportError, ValueError):  # it may be unknown in this process
                if identities([wanted.variant_of(label)], [], versions)[label] != known[label]:
                    return True
        return store.lacks_maps(label, (n for n in names if label in wanted.methods[n]), retry)

    lacking = [*filter(is_needed, labels)]
    variants = [*map(wanted.variant_of, lacking)]
    setup = replace(plan.setup, variants=variants, statistics=wanted.statistics)
    settings = describe(setup, plan.dataset, plan.notes, store)
    digests = statistics_digests([*lacking, *wanted.statistics], wanted.statistics)
    check_agreement(store, settings, digests, plan.items)

    def missing(item: Item) -> dict[str, list[str]]:
        return store.missing(item.name, wanted.methods[item.name], scores, retry)

    def tasks(batch: Sequence[Item]) -> list[ImageWork]:
        return [store.task(item, missing(item)) for item in batch]

    def gains_results(label: str) -> bool:
        if changed:
            return True
        if label in scores:
            lacks = (store.missing(n, wanted.methods[n], [label], retry).values() for n in names)
            return any(any(own) for own in lacks)
        rerun = [metric.label for metric in metrics if metric.needs_method]
        return any(
            store.missing(n, [label], rerun, retry) for n in names if label in wanted.methods[n]
        )

    with _working(setup, running, plan.dataset) as (work, hardware):
        unchanged = {item.name: item for item in plan.items if item.name not in changed}
        for label, identity in identities(variants, metrics, versions).items():
            if known.get(label, identity) != identity:
                if not (is_users(known[label]) or gains_results(label)):
                    continue  # an earlier release's results, to which nothing is added
                check_poolable(
                    label, known[label], identity, store, unchanged, partial(_redo, work)
                )
            known[label] = identity
        forget(store, changed)
        store.begin(settings | {"identities": known}, software | hardware, digests, scores, names)
        # Fixed slices, so that an image has the same batch mates however the run was broken.
        size = running.batch_size
        slices = (wanted.items[start : start + size] for start in range(0, len(names), size))
        left = ([i for i in own if missing(i) or store.is_unseen(i.name, retry)] for own in slices)
        batches = [*filter(None, left)]
        _commit_all(store, work(batches, tasks), sum(map(len, batches)), len(names), running)


def _redo(work: Work, tasks: Sequence[ImageWork]) -> Iterator[ImageResult]:
    """Do these tasks one by one, and store nothing."""
    left = iter(tasks)
    return chain.from_iterable(work([[task.item] for task in tasks], lambda _: [next(left)]))


def _commit_all(
    store: Store, batches: Iterator[list[ImageResult]], n_left: int, total: int, running: Running
) -> None:
    counts: dict[str, Any] = {"total": total, "initial": total - n_left}
    n_failed, told = 0, set[str]()
    with tqdm(**counts, unit="image", smoothing=0.1, disable=not running.show_progress) as bar:
        for batch in batches:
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
    setup: Setup, running: Running, dataset: Dataset
) -> Iterator[tuple[Work, dict[str, Any]]]:
    """A function that works on batches, and the hardware that it uses."""
    before, workers, threads = torch.get_num_threads(), running.workers, running.threads
    try:
        torch.set_num_threads(threads or before)
        worker = Worker(setup)  # also with Ray, so that a bad option is refused before it starts
        if not running.ray:
            device, ahead = setup.model.device, running.decoders
            if ahead is None:  # a user's Dataset may hold CUDA tensors or open files
                ahead = 0 if dataset.layout == "pytorch" else default_decoders(device)
            hardware = {"device": device_name(device), "threads": threads or before}
            yield partial(_work_here, worker, setup.decoder, ahead), hardware
            return
    finally:
        torch.set_num_threads(before)
    address = running.ray if isinstance(running.ray, str) else "local"
    with connected_to_ray(address, workers and workers * (threads or 1)) as cluster:
        resources = available_resources(cluster, workers, threads, setup.model._keeps_to_cpu)
        yield (
            lambda batches, tasks: work_on_ray(cluster, setup, resources, map(tasks, batches)),
            {"device": "Ray", **resources._asdict()},
        )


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
