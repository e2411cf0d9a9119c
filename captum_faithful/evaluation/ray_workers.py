"""The same workers as Ray actors: one model per GPU, or per share of the CPUs."""

import logging
import os
import platform
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from captum_common.warnings import RunWarning, warn

from ..models.loading import choose_device
from ..names import import_extra
from .batches import ImageResult, ImageWork, Problem
from .worker import Setup, Worker

_MOST_DEATHS = 3  # on one image, which is then taken to be the cause
_MOST_DEFAULT_THREADS = 4
_QUIET_WAIT, _PATIENT_WAIT = 10.0, 300.0  # seconds, in a full cluster and in one with room
# The second is Ray's switch for staying on the loopback interface, on any system.
_LOCAL_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class WorkerResources(NamedTuple):
    workers: int
    threads: int
    gpus: float  # for each worker


class _Actor:
    def __init__(self, setup: Setup, resources: WorkerResources) -> None:
        # One image may be missing for good, and is then a failure of its own.
        if not any(sample.path.exists() for sample in setup.companions):
            raise FileNotFoundError(
                f"{platform.node()} cannot see {setup.companions[0].path.parent}"
            )
        torch.set_num_threads(resources.threads)
        device = choose_device("auto" if resources.gpus else "cpu")  # not every GPU is CUDA's
        model = replace(setup.model, module=setup.model.module.to(device), device=device)
        self._worker = Worker(replace(setup, model=model))

    def work(self, batch: list[ImageWork]) -> list[ImageResult]:
        return self._worker.work(batch)


@contextmanager
def connected_to_ray(address: str, cpus_needed: int | None) -> Iterator[Any]:
    """A Ray that the caller has started is used as it is, and left running."""
    local = address == "local"
    with patch.dict(os.environ, _LOCAL_ONLY if local else {"RAY_USAGE_STATS_ENABLED": "0"}):
        ray = import_extra("ray")
        if ray.is_initialized():
            yield ray
            return
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if local:
                # Even with the dashboard and the statistics off, its server would be started, and
                # would ask the clouds' metadata services where it is running.
                n_cpus = cpus_needed if (cpus_needed or 0) > (os.cpu_count() or 1) else None
                node = import_extra("ray._private.node").Node
                with patch.object(node, "start_api_server", lambda *_, **__: None, create=True):
                    ray.init("local", num_cpus=n_cpus, include_dashboard=False, **quiet)
            else:
                ray.init(address, **quiet)
            yield ray
        finally:
            ray.shutdown()


def available_resources(
    ray: Any, workers: int | None, threads: int | None, cpu_only: bool
) -> WorkerResources:
    kinds = ("CPU",) if cpu_only else ("CPU", "GPU")
    return choose_resources({k: ray.cluster_resources().get(k, 0) for k in kinds}, workers, threads)


def choose_resources(
    cluster: dict[str, float], workers: int | None, threads: int | None
) -> WorkerResources:
    cpus, gpus = (int(cluster.get(kind, 0)) for kind in ("CPU", "GPU"))
    by_cpus = cpus // threads if threads else max(cpus // _MOST_DEFAULT_THREADS, min(cpus, 2))
    workers = workers or gpus or max(by_cpus, 1)
    threads = threads or min(max(cpus // workers, 1), _MOST_DEFAULT_THREADS)
    if workers * threads > cpus:
        raise ValueError(
            f"{workers} workers of {threads} threads need more than the cluster's {cpus} CPUs. "
            "Lower --workers or --threads."
        )
    return WorkerResources(workers, threads, 1 / -(-workers // gpus) if gpus else 0)


def work_on_ray(
    ray: Any, setup: Setup, resources: WorkerResources, batches: Iterable[list[ImageWork]]
) -> Iterator[list[ImageResult]]:
    """Results as they come. A worker that dies is replaced, and its batch is done again: whole
    at first, and then image by image."""
    kind = ray.remote(num_cpus=resources.threads, num_gpus=resources.gpus)(_Actor)
    shared, fresh = ray.put(setup), iter(batches)
    again = deque(islice(fresh, resources.workers))
    deaths: Counter[str] = Counter()
    room = ray.available_resources().get("CPU", 0) >= len(again) * resources.threads
    idle = [kind.remote(shared, resources) for _ in again]
    busy: dict[Any, tuple[Any, list[ImageWork]]] = {}
    try:
        _wait_until_started(ray, idle, resources, _PATIENT_WAIT if room else _QUIET_WAIT)
        while True:
            while len(busy) < resources.workers and (
                batch := again.popleft() if again else next(fresh, None)
            ):
                actor = idle.pop() if idle else kind.remote(shared, resources)
                busy[actor.work.remote(batch)] = actor, batch
            if not busy:
                return
            (ready,), _ = ray.wait(list(busy))
            actor, batch = busy.pop(ready)
            try:
                done = ray.get(ready)
                idle.append(actor)
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                _check_started(error)
                name = batch[0].item.name
                deaths.update(task.item.name for task in batch)
                warn(RunWarning(f"A Ray worker died in the batch of {name}, and is replaced."))
                if deaths[name] < _MOST_DEATHS:
                    again.extend([batch] if deaths[name] == 1 else ([task] for task in batch))
                    continue
                cause = f"{_MOST_DEATHS} workers died on this image, perhaps for lack of memory."
                done = [ImageResult(name, problems=[Problem(None, None, "error", cause)])]
            yield done
    finally:
        for actor in (*idle, *(actor for actor, _ in busy.values())):
            with suppress(ray.exceptions.RayError):
                ray.kill(actor)


def _wait_until_started(
    ray: Any, actors: list[Any], resources: WorkerResources, timeout: float
) -> None:
    """All of them, so that one that cannot work stops the run before the first image."""
    waiting = [actor.__ray_ready__.remote() for actor in actors]
    while waiting:
        ready, waiting = ray.wait(waiting, timeout=timeout)
        try:
            ray.get(ready)
        except ray.exceptions.RayActorError as error:
            _check_started(error)
        if not ready:
            free, timeout = ray.available_resources(), _PATIENT_WAIT
            warn(
                RunWarning(
                    f"Waiting for {len(waiting)} Ray workers to start. Each needs "
                    f"{resources.threads} CPUs and {resources.gpus:g} GPUs on one node, and the "
                    f"cluster has {free.get('CPU', 0):g} and {free.get('GPU', 0):g} free. Lower "
                    "--workers or --threads."
                )
            )


def _check_started(error: Exception) -> None:
    if getattr(error, "actor_init_failed", False):
        raise ValueError(
            f"A Ray worker could not start: {str(error).strip().splitlines()[-1]}. Every node "
            "needs the same packages, any code of your own, and the data at the same paths."
        ) from error
