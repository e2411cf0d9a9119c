"""Bringing a results file up to what is wanted, in this process or on Ray."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm

from captum_common.checks import check_integer

from ..datasets import Dataset
from ..methods.variants import Variant
from .configuration import (
    check_agreement,
    describe,
    device_name,
    environment,
    statistics_digests,
)
from .decoding import Decoder, decoded_ahead, default_decoders
from .messages import ImageResult, ImageWork, Item
from .planning import Plan
from .pooling import check_poolable, identities, is_users
from .problems import tell_new_warnings
from .ray_workers import available_resources, connected_to_ray, work_on_ray
from .staleness import changed_images, forget
from .store import Store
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
