"""This module holds `evaluate`, and the steps that bring a results file up to date.

`evaluate` turns its arguments into a plan. `complete_results` then finds what the file lacks,
checks that new results are comparable with the stored ones, and commits them batch by batch. The
command `inspect` uses `complete_results` too.

A variant is a method with its options. The label of a variant or a metric is the text under which
its results are stored, such as "mhe:preset=paper".
"""

import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm

from captum_common.checks import check_flag, check_integer
from captum_common.version import __version__
from captum_common.warnings import RunWarning, warn

from ..datasets import Dataset
from ..methods.runner import statistics_files
from ..methods.table import CONTROLS, Variant, parse_variant
from ..models.loaded import LoadedModel
from .batches import ImageResult, ImageWork, Item
from .executors import (
    Executor,
    LocalExecutor,
    RayExecutor,
    available_resources,
    connected_to_ray,
    default_n_decoders,
)
from .planning import (
    EvaluationPlan,
    Methods,
    as_dataset,
    as_loaded_model,
    as_names,
    choose_controls,
    choose_metrics,
    choose_variants,
    make_plan,
)
from .pooling import (
    check_same_code,
    check_same_settings,
    describe_settings,
    digest_statistics,
    find_changed_images,
    installed_version,
    is_user_code,
    method_identity,
    metric_identity,
)
from .results import Results, find_label, read_results
from .scoring import Metric
from .store import Identity, Store, open_store
from .worker import Setup, Worker

# The file records the version of each of these that is installed.
_LIBRARIES = (
    "captum",
    "torch",
    "torchvision",
    "timm",
    "transformers",
    "open_clip_torch",
    "grad-cam",
    "numpy",
    "scipy",
    "pillow",
    "ray",
)
_MOST_CHANGED_IMAGES_NAMED = 5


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
        dataset: A data set's folder, or the result of `read_dataset`. It may also be a PyTorch
            `Dataset` of images or (image, label) pairs. Its PIL images are preprocessed, and its
            float tensors are taken as the model's input.
        model: A model's name as `load_model` takes it, or the result of `load_model`.
        methods: Names of methods, with any options, as in "mhe:preset=paper". It may also be a dict
            from names to factories, as for `register_method`. None means the methods in `out`.
        metrics: Names of metrics, with any options, as in "deletion:protocol=mhe". None means the
            metrics in `out`. In a new folder it means `relevance_gain`, the confidence metrics,
            `pnn`, `deletion`, `insertion`, and the localisation metrics if there are boxes.
        out: The folder of `results.sqlite`.
        limit: The number of images to evaluate, drawn at random with `seed`. Raising the limit
            later keeps the same images and adds more. None means all the images.
        controls: Whether to add the control methods, which make a map without calling the model:
            "random", "centre", "edges" and, if `dis` or `pnn` is scored, "everything". None adds
            them if `relevance_gain` is scored.
        seed: The seed of the sample, and of every map.
        target: The class to explain in each image: "predicted" or "true". A class's name or number
            explains that same class in every image.
        mask_classes: Whether to hide the other 800 classes from the model, on ImageNet-A and -R.
        statistics: A file from `calibrate`, for the variants of CoIBA or of IBA.
        retry: Whether to try again what has failed.
        redo: Methods or metrics in `out` whose results are to be made again, as after a fix.
        drop: Methods or metrics to take out of `out`.
        ray: True starts Ray on this machine, and an address joins a cluster.
        workers: The number of Ray's actors. None means one per GPU, or else one per four CPUs.
        threads: The number of PyTorch's threads in each worker.
        batch_size: The number of images that are explained, scored and committed together.
        decoders: The number of processes that decode images in advance. None means up to 8 if the
            model is on a GPU and the system is Linux, and otherwise 0.
        show_progress: Whether to show a bar with the time left.

    Returns:
        All the results in `out`, including those of earlier calls.

    Raises:
        ValueError: If an option is wrong, if the results in `out` were made with other settings,
            or if another run is writing to `out`.

    Examples:
        >>> results = evaluate("imagenet", "vit-base", ["coiba", "generic"], out="run", limit=100)
        >>> results.scores("coiba", "insertion").mean()
    """
    if controls is not None:
        check_flag("controls", controls)
    if limit is not None:
        check_integer("limit", limit)
    options = RunOptions(retry, ray, workers, threads, batch_size, decoders, show_progress)
    # Loading the model is slow, so it waits until the other arguments have been checked.
    get_model = cache(partial(as_loaded_model, model, for_ray=bool(ray)))
    dataset = as_dataset(dataset, get_model)
    named_variants = {} if methods is None else choose_variants(methods)
    chosen_metrics = None if metrics is None else choose_metrics(metrics, dataset)

    def variant_of(label: str) -> Variant:
        return named_variants[label] if label in named_variants else parse_variant(label)

    with open_store(Path(out), "evaluation") as store:
        dropped = _stored_labels(store, drop)
        redone = _stored_labels(store, redo)
        store.clear(redone, dropped)

        if chosen_metrics is None:
            chosen_metrics = choose_metrics(list(store.metric_ids), dataset)

        # Use the methods that the user named, or else those in the file. Then add the methods to
        # redo, and the controls.
        labels = list(store.method_ids if methods is None else named_variants)
        labels += [label for label in redone if label in store.method_ids]
        if all(label in dropped for label in labels):
            raise ValueError("Name at least one method, such as --method mhe.")
        labels += choose_controls(controls, chosen_metrics)
        labels = [label for label in dict.fromkeys(labels) if label not in dropped]
        chosen_metrics = [metric for metric in chosen_metrics if metric.label not in dropped]

        plan = make_plan(dataset, get_model(), chosen_metrics, target, mask_classes, seed)
        items = plan.items[:limit]
        workload = Workload(
            items=items,
            methods={item.name: labels for item in items},
            variant_of=variant_of,
            statistics=statistics_files(map(variant_of, labels), statistics),
        )
        complete_results(store, plan, workload, options)
    return warn_of_failures(read_results(out))


@dataclass(frozen=True)
class RunOptions:
    """These are the options of `evaluate` that say how the work is done, and change no result."""

    retry: bool
    ray: bool | str
    workers: int | None
    threads: int | None
    batch_size: int
    decoders: int | None
    show_progress: bool

    def __post_init__(self) -> None:
        check_integer("batch_size", self.batch_size)
        if self.decoders is not None:
            check_integer("decoders", self.decoders, minimum=0)
        if self.workers is not None:
            check_integer("workers", self.workers)
        if self.threads is not None:
            check_integer("threads", self.threads)
        if self.workers is not None and not self.ray:
            raise ValueError(
                "workers are Ray's actors: pass --ray as well, or leave --workers out."
            )


class Workload(NamedTuple):
    """A workload says which maps a results file is to hold.

    Attributes:
        items: The images.
        methods: The labels of the methods to run on each image, by the image's name. For an image
            without methods, only the model's prediction is stored.
        variant_of: A function from a label to its variant. It is called only for a method that has
            to run, so a user's stored maps can be scored without the code that made them.
        statistics: The user's statistics file, by the label of each method that loads it.
    """

    items: Sequence[Item]
    methods: Mapping[str, Sequence[str]]
    variant_of: Callable[[str], Variant]
    statistics: Mapping[str, Path]


def complete_results(
    store: Store, plan: EvaluationPlan, workload: Workload, options: RunOptions
) -> None:
    """Compute whatever is wanted and not yet stored. Nothing is altered until all checks pass."""
    # `plan.checked` says that this run has looked for changed images already.
    changed_images = {} if plan.checked else find_changed_images(store, plan)
    backlog = _Backlog(store, workload, plan.setup.metrics, options.retry, changed_images)
    setup = replace(plan.setup, variants=backlog.variants_to_run(), statistics=workload.statistics)
    settings = describe_settings(plan, store)
    statistics_digests = digest_statistics(setup)
    check_same_settings(store, settings, statistics_digests, plan.items)

    with open_executor(store, setup, plan.dataset, options) as executor:
        unchanged = {item.name: item for item in plan.items if item.name not in changed_images}
        identities = _checked_identities(store, setup, backlog, unchanged, executor)
        if changed_images:
            _forget_images(store, changed_images)
        store.begin(
            settings=settings | {"identities": identities},
            environment=_describe_software() | executor.describe_hardware(),
            statistics_digests=statistics_digests,
            metrics=[metric.label for metric in setup.metrics],
            images=[item.name for item in workload.items],
        )
        _work_through(backlog, executor, store, options)


def warn_of_failures(results: Results) -> Results:
    """Warn once if anything has failed, and return the results."""
    if results.failures:
        n_failed = len({failure.image for failure in results.failures})
        example = results.failures[0]
        message = (
            f"{n_failed} of {len(results.images)} images have failures, such as "
            f"{example.image}: {example.message} The report lists them, and --retry tries "
            "them again."
        )
        warn(RunWarning(message))
    return results


@dataclass(frozen=True)
class _Backlog:
    """The backlog is what is wanted and not in the store. It shrinks as batches are committed."""

    store: Store
    workload: Workload
    metrics: Sequence[Metric]
    retry: bool
    changed_images: Mapping[str, str]

    def variants_to_run(self) -> list[Variant]:
        """Return the methods whose stored maps are not enough, so that they need an explainer."""
        labels = dict.fromkeys(chain.from_iterable(self.workload.methods.values()))
        if self.changed_images or any(metric.needs_method for metric in self.metrics):
            return [self.workload.variant_of(label) for label in labels]
        identities = self.store.identities()
        return [
            self.workload.variant_of(label)
            for label in labels
            if self._user_code_differs(label, identities.get(label))
            or self._lacks(label, metrics=[])
        ]

    def adds_results_of(self, label: str) -> bool:
        """Tell whether this method or metric will compute anything that is then stored."""
        if self.changed_images:
            return True
        if any(metric.label == label for metric in self.metrics):
            return self._lacks_scores_by(label)
        # A method runs to make a missing map, or because a metric needs further maps from it.
        rerunning_metrics = [metric.label for metric in self.metrics if metric.needs_method]
        return self._lacks(label, rerunning_metrics)

    def batches(self, batch_size: int) -> list[list[Item]]:
        """Return the images that have work left, in batches.

        The images are cut into batches first, and the finished ones are removed afterwards. So a
        resumed run batches each image with the same others as an uninterrupted run would, and gets
        the same rounding errors.
        """
        batches = []
        for start in range(0, len(self.workload.items), batch_size):
            items = self.workload.items[start : start + batch_size]
            unfinished = [item for item in items if self._is_unfinished(item)]
            if unfinished:
                batches.append(unfinished)
        return batches

    def work_for(self, batch: Sequence[Item]) -> list[ImageWork]:
        """Return what is left to do for each image of a batch."""
        return [self.store.work_for(item, self._missing(item)) for item in batch]

    def _missing(self, item: Item) -> dict[str, list[str]]:
        metrics = [metric.label for metric in self.metrics]
        return self.store.missing(item.name, self.workload.methods[item.name], metrics, self.retry)

    def _is_unfinished(self, item: Item) -> bool:
        return bool(self._missing(item)) or self.store.needs_prediction(item.name, self.retry)

    def _lacks(self, method: str, metrics: Sequence[str]) -> bool:
        """Tell whether any image lacks this method's map, or its score by one of these metrics."""
        return any(
            self.store.missing(name, [method], metrics, self.retry)
            for name, methods in self.workload.methods.items()
            if method in methods
        )

    def _lacks_scores_by(self, metric: str) -> bool:
        for name, methods in self.workload.methods.items():
            metrics_by_method = self.store.missing(name, methods, [metric], self.retry)
            if any(metrics_by_method.values()):
                return True
        return False

    def _user_code_differs(self, method: str, stored_identity: Identity | None) -> bool:
        if not is_user_code(stored_identity):
            return False
        try:
            return method_identity(self.workload.variant_of(method)) != stored_identity
        except (ImportError, ValueError):  # This process does not have the user's code.
            return False


def _stored_labels(store: Store, texts: str | Sequence[str]) -> list[str]:
    """Return the file's labels for some methods or metrics, however the user has spelled them."""
    labels = [*store.method_ids, *store.metric_ids]
    return [labels[find_label(text, labels)] for text in as_names(texts)]


@contextmanager
def open_executor(
    store: Store, setup: Setup, dataset: Dataset, options: RunOptions
) -> Iterator[Executor]:
    """Try out the methods and metrics, and then yield an executor for them."""
    with _torch_threads(options.threads):
        # A run on Ray builds this worker too, so that a bad option is refused before Ray starts.
        worker = Worker(setup)
        # If a method or a metric has stored results, its options are known to work.
        worker.check_options(skipped_labels=store.identities().keys())
        if not options.ray:
            n_decoders = options.decoders
            if n_decoders is None:
                n_decoders = default_n_decoders(setup.model.device, dataset.layout)
            yield LocalExecutor(worker, setup, n_decoders)
            return

    with ray_connection(options) as ray:
        cpu_only = setup.model._keeps_to_cpu
        resources = available_resources(ray, options.workers, options.threads, cpu_only)
        yield RayExecutor(ray, setup, resources)


def ray_connection(options: RunOptions) -> AbstractContextManager[Any]:
    """Return a context that is connected to Ray, if it is asked for. Inner ones share it."""
    if not options.ray:
        return nullcontext()
    address = options.ray if isinstance(options.ray, str) else "local"
    cpus_needed = None
    if options.workers is not None:
        cpus_needed = options.workers * (options.threads or 1)
    return connected_to_ray(address, cpus_needed)


@contextmanager
def _torch_threads(n_threads: int | None) -> Iterator[None]:
    n_threads_before = torch.get_num_threads()
    torch.set_num_threads(n_threads or n_threads_before)
    try:
        yield
    finally:
        torch.set_num_threads(n_threads_before)


def _checked_identities(
    store: Store, setup: Setup, backlog: _Backlog, items: Mapping[str, Item], executor: Executor
) -> dict[str, Identity | None]:
    """Return the identities to store. Refuse any label whose code no longer gives its results."""
    current = {variant.label: method_identity(variant) for variant in setup.variants}
    current |= {metric.label: metric_identity(metric) for metric in setup.metrics}
    identities = store.identities()
    for label, identity in current.items():
        has_results = label in identities
        stored_identity = identities.get(label)
        if has_results and stored_identity != identity:
            if not is_user_code(stored_identity) and not backlog.adds_results_of(label):
                # An earlier release made these results, and this run adds none to them. So there
                # is nothing to check, and the file keeps that release's identity.
                continue
            check_same_code(label, stored_identity, identity, store, items, executor)
        identities[label] = identity
    return identities


def _forget_images(store: Store, changed_images: Mapping[str, str]) -> None:
    store.forget_images(changed_images)
    changes = [f"{name} (its {change})" for name, change in changed_images.items()]
    examples = ", ".join(changes[:_MOST_CHANGED_IMAGES_NAMED])
    message = (
        f"Changed since they were evaluated, and done again: {len(changes)} images, {examples}."
    )
    warn(RunWarning(message))


def _describe_software() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "captum-faithful": __version__}
    for library in _LIBRARIES:
        if version := installed_version(library):
            versions[library] = version
    return {"versions": versions, "system": f"{platform.system()} {platform.machine()}"}


def _work_through(backlog: _Backlog, executor: Executor, store: Store, options: RunOptions) -> None:
    """Have the executor do the backlog, and commit each batch as it comes."""
    batches = backlog.batches(options.batch_size)
    n_images = len(backlog.workload.items)
    n_finished = n_images - sum(len(batch) for batch in batches)
    n_failed = 0
    issued_warnings: set[str] = set()
    with tqdm(
        total=n_images,
        initial=n_finished,
        unit="image",
        smoothing=0.1,
        disable=not options.show_progress,
    ) as progress:
        for results in executor.run(map(backlog.work_for, batches), items=batches):
            store.commit(results)
            for result in results:
                _issue_new_warnings(result, issued_warnings)
            n_failed += sum(result.has_errors for result in results)
            if n_failed:
                progress.set_postfix(failed=n_failed, refresh=False)
            progress.update(len(results))


def _issue_new_warnings(result: ImageResult, issued_warnings: set[str]) -> None:
    """Issue an image's warnings, except those that repeat an earlier one with other numbers."""
    for problem in result.problems:
        # The controls' maps are meant to be poor, so warnings about them are left to the report.
        if problem.kind != "warning" or problem.method in CONTROLS:
            continue
        without_numbers = re.sub(r"[-\d.]+", "", problem.message)
        if without_numbers in issued_warnings:
            continue
        issued_warnings.add(without_numbers)
        source = f"{result.name}, with {problem.method}" if problem.method else result.name
        warn(RunWarning(f"{problem.message} (First for {source}.)"))
