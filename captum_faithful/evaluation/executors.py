"""An executor hands batches to workers, and yields their results.

The local executor has one worker in this process. The Ray executor has a worker on each of several
actors, with one model for each GPU or for each share of the CPUs.
"""

import logging
import math
import os
import platform
import sys
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader, Dataset

from captum_common.warnings import RunWarning, warn

from ..models.loading import choose_device
from ..names import import_extra
from .batches import DecodedImage, Decoder, ImageResult, ImageWork, Item, Problem
from .worker import Setup, Worker

# A job is any other work that needs a worker's model, such as a test of an inspection.
Job = Callable[[Worker], Any]

_MOST_DEFAULT_DECODERS = 8
_MOST_DEFAULT_THREADS = 4
# Once this many workers have died on one image, the image is taken to be the cause.
_MOST_DEATHS = 3
# If no further worker starts for this many seconds, the user is warned. The wait is longer if the
# cluster has enough free CPUs, since a worker may then just be loading a large model.
_SECONDS_IN_FULL_CLUSTER = 10.0
_SECONDS_WITH_ROOM = 300.0
# Ray frees the CPUs of actors that were stopped within so many seconds.
_SECONDS_TO_RELEASE = 5.0

_NO_USAGE_STATISTICS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Despite its name, this keeps Ray on the loopback interface on every system.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


class Executor(ABC):
    """An executor decides where the work is done."""

    @abstractmethod
    def describe_hardware(self) -> dict[str, Any]:
        """Return what the results file records of the hardware."""

    @abstractmethod
    def run(
        self, batches: Iterable[list[ImageWork]], items: Sequence[Sequence[Item]]
    ) -> Iterator[list[ImageResult]]:
        """Yield the results of each batch, in any order.

        Args:
            batches: The work to do. A batch may hold stored maps, which take much memory, so it is
                taken from this iterable only when its turn comes.
            items: The images of those batches, so that they can be decoded ahead.
        """

    @abstractmethod
    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[Any]:
        """Yield the result of each job, in any order. An error in one of them is raised."""

    def run_singly(self, work: Sequence[ImageWork]) -> list[ImageResult]:
        """Do each image's work as a batch of its own, and return the results in any order."""
        batches = [[image_work] for image_work in work]
        items = [[image_work.item] for image_work in work]
        return [result for (result,) in self.run(batches, items)]


class LocalExecutor(Executor):
    """This executor runs in this process, while `n_decoders` processes decode the next images."""

    def __init__(self, worker: Worker, setup: Setup, n_decoders: int) -> None:
        self._worker = worker
        self._setup = setup
        self._n_decoders = n_decoders

    def describe_hardware(self) -> dict[str, Any]:
        device = self._setup.model.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        return {"device": name, "threads": torch.get_num_threads()}

    def run(
        self, batches: Iterable[list[ImageWork]], items: Sequence[Sequence[Item]]
    ) -> Iterator[list[ImageResult]]:
        loader = DataLoader(
            _DecodedBatches(items, self._setup.decoder),
            batch_size=None,
            collate_fn=list,
            num_workers=self._n_decoders,
            generator=torch.Generator(),  # Otherwise the loader draws from the global generator.
        )
        for batch, decoded_images in zip(batches, loader, strict=True):
            yield self._worker.work(batch, decoded_images)

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[Any]:
        return (job(self._worker) for job in jobs)


class _DecodedBatches(Dataset[list[DecodedImage]]):
    def __init__(self, batches: Sequence[Sequence[Item]], decoder: Decoder) -> None:
        self._batches = batches
        self._decoder = decoder

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> list[DecodedImage]:
        return self._decoder.decode(self._batches[index])


def default_n_decoders(device: torch.device, layout: str) -> int:
    """Return how many processes decode images ahead, if the user does not say."""
    if layout == "pytorch":  # A user's Dataset may hold CUDA tensors or open files.
        return 0
    if device.type == "cpu":  # The decoders would only take cores from the model.
        return 0
    # A child process that is not forked imports the user's script, and so would run it again
    # unless the script has an `if __name__ == "__main__"` guard.
    forks_by_default = sys.platform == "linux" and sys.version_info < (3, 14)
    if not forks_by_default:
        return 0
    return min(_n_local_cpus() // 2, _MOST_DEFAULT_DECODERS)


class WorkerResources(NamedTuple):
    """These are the number of Ray workers, and the threads and the share of a GPU that each has."""

    workers: int
    threads: int
    gpus: float


class RayExecutor(Executor):
    """This executor spreads the batches over Ray actors, each with its own copy of the model."""

    def __init__(self, ray: Any, setup: Setup, resources: WorkerResources) -> None:
        self._ray = ray
        self._setup = setup
        self._resources = resources

    def describe_hardware(self) -> dict[str, Any]:
        return {"device": "Ray", **self._resources._asdict()}

    def run(
        self, batches: Iterable[list[ImageWork]], items: Sequence[Sequence[Item]]
    ) -> Iterator[list[ImageResult]]:
        # Each actor decodes its own images, so the items are not needed here.
        return _ActorPool(self._ray, self._setup, self._resources, batches).results()

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[Any]:
        pool = _JobPool(self._ray, self._setup, self._resources, ([job] for job in jobs))
        return (result for (result,) in pool.results())


@contextmanager
def connected_to_ray(address: str, cpus_needed: int | None) -> Iterator[Any]:
    """Yield the module `ray`, connected to a cluster. The address "local" starts one here.

    If the caller has initialised Ray already, that connection is used, and is left open.
    """
    is_local = address == "local"
    variables = _NO_USAGE_STATISTICS | _LOOPBACK_ONLY if is_local else _NO_USAGE_STATISTICS
    with patch.dict(os.environ, variables):
        ray = import_extra("ray")
        if ray.is_initialized():
            yield ray
            return
        try:
            if is_local:
                _start_local_ray(ray, cpus_needed)
            else:
                ray.init(address, **_QUIET)
            yield ray
        finally:
            ray.shutdown()


def available_resources(
    ray: Any, workers: int | None, threads: int | None, cpu_only: bool
) -> WorkerResources:
    """Divide the cluster's CPUs and GPUs among the workers. With `cpu_only`, no GPU is used."""
    cluster = dict(ray.cluster_resources())
    if cpu_only:
        cluster["GPU"] = 0
    return choose_resources(cluster, workers, threads)


def choose_resources(
    cluster: Mapping[str, float], workers: int | None, threads: int | None
) -> WorkerResources:
    """Return the workers' resources, with a default for `workers` or `threads` if it is None."""
    n_cpus = int(cluster.get("CPU", 0))
    n_gpus = int(cluster.get("GPU", 0))
    if workers is None:
        workers = _default_n_workers(n_cpus, n_gpus, threads)
    if threads is None:
        cpus_per_worker = max(n_cpus // workers, 1)
        threads = min(cpus_per_worker, _MOST_DEFAULT_THREADS)
    if workers * threads > n_cpus:
        raise ValueError(
            f"{workers} workers of {threads} threads need more than the cluster's {n_cpus} CPUs. "
            "Lower --workers or --threads."
        )
    if n_gpus == 0:
        return WorkerResources(workers, threads, gpus=0)
    workers_per_gpu = math.ceil(workers / n_gpus)
    return WorkerResources(workers, threads, gpus=1 / workers_per_gpu)


class _Actor:
    """An actor is a worker in a process of Ray's, on the device that Ray has given it."""

    def __init__(self, setup: Setup, resources: WorkerResources) -> None:
        # The companions are a few images of the data set. If none of them exists here, this node
        # cannot see the data. If only some are missing, those fail as any unreadable image does.
        if not any(sample.path.exists() for sample in setup.companions):
            folder = setup.companions[0].path.parent
            raise FileNotFoundError(f"{platform.node()} cannot see {folder}")
        torch.set_num_threads(resources.threads)
        device = choose_device("auto" if resources.gpus else "cpu")  # Not every GPU runs CUDA.
        model = replace(setup.model, module=setup.model.module.to(device), device=device)
        self._worker = Worker(replace(setup, model=model))

    def work(self, batch: list[ImageWork]) -> list[ImageResult]:
        return self._worker.work(batch)

    def do(self, jobs: list[Job]) -> list[Any]:
        return [job(self._worker) for job in jobs]


class _Assignment(NamedTuple):
    """An assignment is a batch, and Ray's handle of the actor that is working on it."""

    actor: Any
    batch: list[Any]


class _ActorPool:
    """A pool keeps its actors busy until the batches run out, and replaces any that dies."""

    def __init__(
        self, ray: Any, setup: Setup, resources: WorkerResources, batches: Iterable[list[Any]]
    ) -> None:
        self._ray = ray
        self._resources = resources
        self._actor_class = ray.remote(num_cpus=resources.threads, num_gpus=resources.gpus)(_Actor)
        self._shared_setup = ray.put(setup)
        self._later_batches = iter(batches)
        # Batches in the queue are assigned before `_later_batches`. The queue starts with one batch
        # for each worker, and a batch returns to it if its actor dies.
        self._queue = deque(islice(self._later_batches, resources.workers))
        self._idle_actors: list[Any] = []
        self._assignments: dict[Any, _Assignment] = {}  # The key is Ray's future of the results.
        self._deaths_by_image: Counter[str] = Counter()

    def results(self) -> Iterator[list[Any]]:
        """Yield each batch's results as they come, and stop the actors at the end."""
        try:
            self._start_actors(len(self._queue))
            self._assign_batches()
            while self._assignments:
                results = self._wait_for_a_batch()
                if results:
                    yield results
                self._assign_batches()
        finally:
            busy_actors = [assignment.actor for assignment in self._assignments.values()]
            for actor in self._idle_actors + busy_actors:
                with suppress(self._ray.exceptions.RayError):
                    self._ray.kill(actor)

    def _new_actor(self) -> Any:
        return self._actor_class.remote(self._shared_setup, self._resources)

    def _start_actors(self, n_actors: int) -> None:
        """Wait for all the actors, so that one which cannot work stops the run at its start."""
        ray = self._ray
        timeout = _SECONDS_WITH_ROOM if self._has_room(n_actors) else _SECONDS_IN_FULL_CLUSTER
        self._idle_actors = [self._new_actor() for _ in range(n_actors)]
        starting = [actor.__ray_ready__.remote() for actor in self._idle_actors]
        while starting:
            started, starting = ray.wait(starting, timeout=timeout)
            try:
                ray.get(started)
            except ray.exceptions.RayActorError as error:
                _raise_if_actor_could_not_start(error)
            if not started:
                self._warn_of_waiting(len(starting))
                timeout = _SECONDS_WITH_ROOM

    def _has_room(self, n_actors: int) -> bool:
        """Tell whether enough CPUs are free. Those of a pool that has just ended take a moment."""
        deadline = time.monotonic() + _SECONDS_TO_RELEASE
        while self._ray.available_resources().get("CPU", 0) < n_actors * self._resources.threads:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True

    def _warn_of_waiting(self, n_actors: int) -> None:
        free = self._ray.available_resources()
        message = (
            f"Waiting for {n_actors} Ray workers to start. Each needs "
            f"{self._resources.threads} CPUs and {self._resources.gpus:g} GPUs on one node, and "
            f"the cluster has {free.get('CPU', 0):g} and {free.get('GPU', 0):g} free. Lower "
            "--workers or --threads."
        )
        warn(RunWarning(message))

    def _assign_batches(self) -> None:
        while len(self._assignments) < self._resources.workers:
            batch = self._queue.popleft() if self._queue else next(self._later_batches, None)
            if batch is None:
                return
            actor = self._idle_actors.pop() if self._idle_actors else self._new_actor()
            self._assignments[self._submit(actor, batch)] = _Assignment(actor, batch)

    def _submit(self, actor: Any, batch: list[Any]) -> Any:
        return actor.work.remote(batch)

    def _wait_for_a_batch(self) -> list[ImageResult]:
        """Return the results of the next batch that finishes, or [] if it has to be retried."""
        ray = self._ray
        finished, _ = ray.wait(list(self._assignments))
        future = finished[0]
        actor, batch = self._assignments.pop(future)
        try:
            results = ray.get(future)
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            _raise_if_actor_could_not_start(error)
            return self._handle_death(batch)
        self._idle_actors.append(actor)
        return results

    def _handle_death(self, batch: list[ImageWork]) -> list[ImageResult]:
        """Queue the batch of a dead actor again and return [], or give up and return a failure.

        After the first death, the whole batch is retried. After the second, each image is retried
        alone. An image on which `_MOST_DEATHS` actors have died is recorded as failed.
        """
        name = batch[0].item.name
        warn(RunWarning(f"A Ray worker died in the batch of {name}, and is replaced."))
        self._deaths_by_image.update(work.item.name for work in batch)
        n_deaths = self._deaths_by_image[name]
        if n_deaths >= _MOST_DEATHS:
            cause = f"{_MOST_DEATHS} workers died on this image, perhaps for lack of memory."
            return [ImageResult(name, problems=[Problem(None, None, "error", cause)])]
        if n_deaths == 1:
            self._queue.append(batch)
        else:
            self._queue.extend([work] for work in batch)
        return []


class _JobPool(_ActorPool):
    """This pool runs jobs, such as an inspection's tests, where its base class works on images.

    Each job travels as a batch of one. A failed image is only recorded, but a failed job stops the
    run, since the caller needs every job's result.
    """

    _n_deaths = 0

    def _submit(self, actor: Any, batch: list[Any]) -> Any:
        return actor.do.remote(batch)

    def _wait_for_a_batch(self) -> list[Any]:
        try:
            return super()._wait_for_a_batch()
        except self._ray.exceptions.RayTaskError as error:
            # The user should see the job's own message, and not Ray's traceback round it.
            raise error.cause from error

    def _handle_death(self, batch: list[Any]) -> list[Any]:
        self._n_deaths += 1
        if self._n_deaths >= _MOST_DEATHS:
            raise OSError(
                f"{_MOST_DEATHS} Ray workers have died, perhaps for lack of memory. Lower "
                "--workers. The same command goes on from here."
            )
        warn(RunWarning("A Ray worker died, and is replaced."))
        self._queue.append(batch)
        return []


def _n_local_cpus() -> int:
    return os.cpu_count() or 1


def _start_local_ray(ray: Any, cpus_needed: int | None) -> None:
    # Ray counts the CPUs itself, unless the user asks for more than the machine has.
    needs_more_cpus = cpus_needed is not None and cpus_needed > _n_local_cpus()
    n_cpus = cpus_needed if needs_more_cpus else None
    # Ray would start its API server even with the dashboard and the statistics off, and that
    # server contacts the cloud providers' metadata services to find out where it is running.
    node_class = import_extra("ray._private.node").Node
    with patch.object(node_class, "start_api_server", lambda *_, **__: None, create=True):
        ray.init("local", num_cpus=n_cpus, include_dashboard=False, **_QUIET)


def _default_n_workers(n_cpus: int, n_gpus: int, threads: int | None) -> int:
    if n_gpus > 0:
        return n_gpus
    if threads is not None:
        return max(n_cpus // threads, 1)
    # Even a small machine gets two workers, or Ray would gain nothing.
    fewest_workers = 2 if n_cpus >= 2 else 1
    return max(n_cpus // _MOST_DEFAULT_THREADS, fewest_workers)


def _raise_if_actor_could_not_start(error: Exception) -> None:
    if getattr(error, "actor_init_failed", False):
        cause = str(error).strip().splitlines()[-1]
        raise ValueError(
            f"A Ray worker could not start: {cause}. Every node needs the same packages, any code "
            "of your own, and the data at the same paths."
        ) from error
