"""Evaluations that are killed, run out of disk, or lose a Ray worker."""

import multiprocessing
import os
import random
import signal
import sys
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from evaluated import METHODS, METRICS, TOY_RUN, table, toy
from layouts import photos, write
from PIL import Image
from toys import TinyViT, may_warn
from warned import FAILURES, FIRST_SEEN, ORDER_IGNORED, prints

from captum_faithful import evaluate, load_model, read_results
from captum_faithful.cli import main
from captum_faithful.datasets import Sample
from captum_faithful.evaluation import executors
from captum_faithful.evaluation.executors import choose_resources, connected_to_ray

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends signals")
N_IMAGES = 60


def command(tmp_path, out, *more, methods=METHODS):
    words = ["evaluate", tmp_path / "photos", "--out", tmp_path / out, *TOY_RUN, *more]
    words += ["--batch-size", 2]
    return [*map(str, words), "--method", *methods, "--metric", *METRICS]


def started(work):
    """A fork, which spares each process the seconds of importing torch."""
    process = multiprocessing.get_context("fork").Process(target=lambda: os._exit(work()))
    process.start()
    return process


def n_done(out):
    with suppress(ValueError):
        return int(np.isfinite(read_results(out).confidences).sum())
    return 0


@prints(ORDER_IGNORED, FIRST_SEEN)
def test_ten_kills_at_random_moments_change_no_score(tmp_path):
    photos(tmp_path / "photos", N_IMAGES)
    assert main(command(tmp_path, "unbroken")) == 0
    moments, progress = random.Random(0), [0]
    for kill in range(10):
        process = started(lambda: main(command(tmp_path, "killed")))
        while kill % 3 and process.is_alive() and n_done(tmp_path / "killed") == progress[-1]:
            time.sleep(0.01)  # the others fall into its start
        time.sleep(moments.uniform(0, 0.08))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        progress.append(n_done(tmp_path / "killed"))
    assert progress == sorted(progress)
    assert 0 < progress[-1] < N_IMAGES
    assert main(command(tmp_path, "killed")) == 0
    killed, unbroken = (read_results(tmp_path / out) for out in ("killed", "unbroken"))
    assert np.array_equal(table(killed), table(unbroken))


@prints(FIRST_SEEN)
def test_a_full_disk_is_a_clear_error_and_loses_nothing(tmp_path, capfd):
    import resource

    photos(tmp_path / "photos", N_IMAGES)
    main(command(tmp_path, "out", "--limit", 4, methods=["saliency"]))
    before = read_results(tmp_path / "out")
    room = before.path.stat().st_size + 20_000

    def without_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        return main(command(tmp_path, "out", methods=["saliency"]))

    process = started(without_room)
    process.join()
    assert process.exitcode == 2
    assert "every image that was committed is kept" in capfd.readouterr().err
    assert 4 < n_done(tmp_path / "out") < N_IMAGES
    assert np.array_equal(table(read_results(tmp_path / "out"))[:4], table(before))
    for out in ("out", "unbroken"):
        assert main(command(tmp_path, out, methods=["saliency"])) == 0
    assert np.array_equal(*(table(read_results(tmp_path / out)) for out in ("out", "unbroken")))


@may_warn("A Ray worker died in the batch of", "Waiting for", FAILURES, ORDER_IGNORED, FIRST_SEEN)
def test_two_ray_workers_of_which_one_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    Image.new("RGB", (20, 20), "white").save(photos(tmp_path / "photos", 11) / "white.png")
    orders = tmp_path / "orders"
    fussy = f"python:evaluated:Fussy:orders={orders}"

    def run(out, methods, **options):
        return evaluate(
            tmp_path / "photos", toy(), methods, METRICS, out=tmp_path / out, threads=1, **options
        )

    unbroken = run("unbroken", [*METHODS, fussy])
    with connected_to_ray("local", cpus_needed=2) as ray:
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        programs = " ".join(" ".join(p.cmdline()) for p in psutil.Process().children())
        assert "dashboard.py" not in programs  # which holds the usage statistics
        write(orders, "die once")
        with pytest.warns(UserWarning, match="worker died in the batch of"):
            spread = run("spread", [*METHODS, fussy], ray=True, workers=2)
        assert not spread.failures
        # The white image has no map from CoIBA, and so no scores.
        assert np.array_equal(table(spread), table(unbroken), equal_nan=True)

        def elsewhere(setup):
            return replace(setup, companions=[Sample("0.png", tmp_path / "unmounted/0.png")])

        hog = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
        ray.get(hog.ready())
        said = []
        monkeypatch.setattr(executors, "_SECONDS_IN_FULL_CLUSTER", 1)
        while ray.available_resources().get("CPU"):
            time.sleep(0.05)
        monkeypatch.setattr(
            executors, "warn", lambda m: (said.append(m), ray.util.remove_placement_group(hog))
        )
        monkeypatch.setattr(
            "captum_faithful.evaluation.run.RayExecutor",
            lambda ray, setup, *more: executors.RayExecutor(ray, elsewhere(setup), *more),
        )
        with pytest.raises(ValueError, match=r"cannot see .*unmounted"):
            run("blind", "random", ray=True, workers=1)
        assert "the cluster has 0 and 0 free" in str(said[0])
        assert n_done(tmp_path / "blind") == 0


class RayInThisProcess:
    """Stands in for Ray, whose actors take seconds to start. An actor dies of white.png."""

    exceptions = SimpleNamespace(
        RayError=ChildProcessError, RayActorError=ChildProcessError, OutOfMemoryError=MemoryError
    )

    def __init__(self):
        self.deadly_batch_sizes = []

    def remote(self, **resources):
        def start(actor):
            return SimpleNamespace(
                __ray_ready__=SimpleNamespace(remote=lambda: None),
                work=SimpleNamespace(remote=lambda batch: lambda: self.work(actor, batch)),
            )

        return lambda kind: SimpleNamespace(remote=lambda *arguments: start(kind(*arguments)))

    def work(self, actor, batch):
        if any(work.item.name == "white.png" for work in batch):
            self.deadly_batch_sizes.append(len(batch))
            raise ChildProcessError
        return actor.work(batch)

    def get(self, future):
        return future() if callable(future) else future

    def wait(self, futures, timeout=None):
        return futures[:1], futures[1:]

    def put(self, value):
        return value

    def kill(self, actor):
        pass

    def cluster_resources(self):
        return {"CPU": 1}

    available_resources = cluster_resources


@may_warn("A Ray worker died in the batch of", FAILURES)
def test_an_image_that_kills_three_workers_fails_alone(tmp_path, monkeypatch):
    Image.new("RGB", (20, 20), "white").save(photos(tmp_path / "photos", 7) / "white.png")
    ray = RayInThisProcess()
    monkeypatch.setattr(
        "captum_faithful.evaluation.run.connected_to_ray", lambda *_: nullcontext(ray)
    )
    results = evaluate(
        tmp_path / "photos", toy(), "saliency", "area", out=tmp_path, ray=True, batch_size=4
    )
    (failure,) = results.failures
    assert (failure.image, "died on this image" in failure.message) == ("white.png", True)
    assert ray.deadly_batch_sizes == [4, 4, 1]
    assert np.isfinite(results.scores("saliency", "area")).sum() == 7


def test_a_model_that_was_put_on_the_cpu_stays_off_a_clusters_gpus():
    ray = SimpleNamespace(cluster_resources=lambda: {"CPU": 8, "GPU": 2})
    for device, gpus in {"cpu": 0, "auto": 1}.items():
        cpu_only = load_model(TinyViT(), size=16, transform="imagenet", device=device)._keeps_to_cpu
        assert executors.available_resources(ray, None, None, cpu_only).gpus == gpus


@pytest.mark.parametrize(
    ("resources", "wishes", "expected"),
    [
        ({"CPU": 2}, (None, None), (2, 1, 0)),
        ({"CPU": 32}, (None, None), (8, 4, 0)),
        ({"CPU": 32}, (None, 16), (2, 16, 0)),
        ({"CPU": 32, "GPU": 2}, (None, None), (2, 4, 1)),
        ({"CPU": 32, "GPU": 2}, (3, 1), (3, 1, 0.5)),
    ],
)
def test_one_model_per_gpu_or_share_of_the_cpus(resources, wishes, expected):
    assert choose_resources(resources, *wishes) == expected
