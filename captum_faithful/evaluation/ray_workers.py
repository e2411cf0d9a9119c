"""The same workers as Ray actors: one model per GPU, or per share of the CPUs."""

import logging
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from captum_common.notices import warn

from ..extras import import_extra
from .messages import ImageResult, ImageWork, Problem
from .worker import Setup, Worker

_MOST_DEATHS = 3  # on one image, which is then taken to be the cause
_MOST_DEFAULT_THREADS = 4
# The second is Ray's switch for staying on the loopback interface, on any system.
_LOCAL_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class WorkerResources(NamedTuple):
    workers: int
    threads: int
    gpus: float  # for each worker


class _Actor:
    def __init__(self, setup: Setup, resources: WorkerResources) -> None:
        torch.set_num_threads(resources.threads)
        device = torch.device("cuda" if resources.gpus else "cpu")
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
    again: deque[list[ImageWork]] = deque()
    deaths: Counter[str] = Counter()
    idle: list[Any] = []
    busy: dict[Any, tuple[Any, list[ImageWork]]] = {}
    try:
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
                if getattr(error, "actor_init_failed", False):
                    raise ValueError(
                        f"A Ray worker could not start: {str(error).strip().splitlines()[-1]}. "
                        "Every node needs the same packages, and any code of your own."
                    ) from error
                name = batch[0].item.name
                deaths.update(task.item.name for task in batch)
                warn(f"A Ray worker died in the batch of {name}, and is replaced.")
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
