"""What matters on a GPU, shown without one: few calls, few waits, no tensor in the wrong place."""

import numpy as np
import pytest
import torch
from architectures import small_resnet
from captum.attr import Saliency
from evaluated import table, with_classes
from layouts import funnybirds, kaggle, photos
from scenes import TASKS, scene
from simulated_device import SimulatedDevice, is_away, send_away
from test_contract import CASES
from texts import PAD, Sentiment, padded, sentence
from torch import nn
from torch.nn.functional import interpolate
from torch.testing import assert_close
from toys import TinyViT, Wrapped, images, may_warn
from warned import FIRST_SEEN, ORDER_IGNORED, WEAK_EVIDENCE

import captum_metrics as metrics
from benchmarks.costs import ScalarReads, counted
from captum_coiba import CoIBA
from captum_coiba.statistics import load_statistics
from captum_faithful import Region, evaluate, load_model, register_metric
from captum_faithful.cli import main
from captum_faithful.evaluation.metric_table import METRICS
from captum_mhe import MHE, LayerMHE, MHEe, fit_confidence

pytestmark = may_warn(*WEAK_EVIDENCE, ORDER_IGNORED, FIRST_SEEN)
KINDS = pytest.mark.parametrize("device", ["cuda", "mps"])
X = images(8, (3, 32, 32))
MODEL_METRICS = {
    **{name: {} for name in ("dis", "average_drop", "average_increase", "pnn")},
    **{name: {"steps": 4} for name in ("deletion", "insertion", "relevance_gain")},
    "road": {"levels": [0.3]},
    "sensitivity_n": {"levels": [20], "n_sets": 8, "seed": 0},
}


def away():
    model, x = Wrapped(TinyViT(patch=8)), X.clone()
    send_away(model, x)
    return model, x


def test_the_simulated_device_refuses_what_a_real_one_would():
    _, x = away()
    with SimulatedDevice() as device:
        with pytest.raises(RuntimeError, match="on the host and on the device"):
            x + torch.ones(32)
        assert not is_away((x * 2).cpu())
        float(x.sum())
    assert device.count == 2


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda x: x.double(), "no float64"),
        (lambda x: x.to("cpu", torch.float64), "move first"),
        (lambda x: interpolate(x, (5, 5), mode="area"), "sizes that divide"),
        (lambda x: interpolate(x[None], (3, 4, 4), mode="area"), "only planes"),
        (lambda x: torch.rand(2, device=x.device, generator=torch.Generator()), "its own device"),
    ],
)
def test_the_simulated_device_refuses_what_apples_would(work, words):
    _, x = away()
    with SimulatedDevice("mps"), pytest.raises((TypeError, RuntimeError), match=words):
        work(x)


@pytest.mark.parametrize(
    ("name", "device"),
    # CUDA differs from the stricter MPS where sums stay on the device in float64.
    [(name, "mps") for name in CASES]
    + [(name, "cuda") for name in CASES if name.startswith(("mhe", "coiba"))],
)
def test_a_method_keeps_its_tensors_on_the_device(name, device):
    (kind, options), (model, x) = CASES[name], away()
    with SimulatedDevice(device):
        found = kind(model).attribute(x[:2], target=[1, 2], **options, seed=0)
    assert is_away(found)
    expected = kind(TinyViT(patch=8)).attribute(X[:2], target=[1, 2], **options, seed=0)
    assert_close(found, expected, atol=1e-3 * float(expected.abs().max()), rtol=0)


@KINDS
@pytest.mark.parametrize(("name", "options"), MODEL_METRICS.items())
def test_a_metric_keeps_its_tensors_on_the_device_and_waits_a_few_times(name, options, device):
    (model, x), metric = away(), getattr(metrics, name)
    with counted(model, SimulatedDevice(device)) as counts:
        found = metric(model, x, x.abs(), **options)
    assert counts["calls"] <= 4
    assert counts["reads"] <= 10
    assert_close(found, metric(TinyViT(patch=8), X, X.abs(), **options), atol=1e-4, rtol=0)


@pytest.mark.parametrize("reads", [ScalarReads, SimulatedDevice])
@pytest.mark.parametrize(
    ("options", "rows", "calls"),
    [
        ({}, 60, 20),
        ({"gradients": False}, 490, 34),
        ({"gradients": False, "perturbations_per_eval": 4096}, 490, 24),
    ],
)
def test_the_calls_and_reads_of_mhe(options, rows, calls, reads):
    model, x = away()
    with counted(model, reads()) as counts:
        MHE(model).attribute(x, seed=0, **options)
    assert counts["rows"] > 8 * rows
    assert counts["calls"] <= calls
    assert counts["reads"] <= 2 * counts["calls"]


@pytest.mark.parametrize("reads", [ScalarReads, SimulatedDevice])
@pytest.mark.parametrize("target", [None, [0, 1, 2, 3] * 2])
def test_the_calls_and_reads_of_coiba(target, reads):
    model, x = away()
    coiba = CoIBA(model)
    with reads():
        coiba.attribute(x[:1], n_updates=1)  # which finds the layers, and calibrates
    with counted(model, reads()) as counts:
        coiba.attribute(x, target=target, seed=0)
    assert counts["calls"] <= 14
    assert counts["reads"] <= 20


def on_both(device, work):
    """Return what the work gives on the simulated device, and what it gives on the CPU."""
    with SimulatedDevice(device):
        found = work(device)
        assert is_away(found)
        found = found.cpu()
    return found, work("cpu")


@KINDS
@pytest.mark.parametrize("kind", [MHE, CoIBA])
@pytest.mark.parametrize("name", [name for name in TASKS if name != "answer"])
def test_a_task_gives_the_map_that_it_gives_on_the_cpu(name, kind, device):
    toy, as_task = TASKS[name]
    options = {"n_samples": 64, "grid_size": 4} if kind is MHE else {"n_updates": 2}

    def explained(place):
        task, column = as_task(toy(), 0)
        return kind(task.to(place)).attribute(scene().to(place), target=column, seed=0, **options)

    found, expected = on_both(device, explained)
    assert_close(found, expected, atol=1e-2 * float(expected.max()), rtol=0)


@pytest.mark.parametrize("size", [(5, 7), (2, 5, 7)])
def test_a_region_needs_no_pooling_on_the_device(size):
    logits = images(1, (3, *size))
    mask = images(1, (3, 16, 16)[-len(size) :])[0] > 0

    def scores(place):
        return Region(lambda _: logits.to(place), mask.to(place))(mask[None, None].to(place))

    weights = interpolate(mask[None, None].float(), size, mode="area")
    expected = (logits * weights).flatten(2).sum(2) / weights.sum()
    assert_close(on_both("mps", scores)[0], expected)


@KINDS
def test_few_groups_on_the_device(device):
    groups = torch.arange(32).expand(32, -1) // 11

    def explained(place):
        explainer = MHE(TinyViT(patch=8).to(place))
        return explainer.attribute(X[:2].to(place), feature_mask=groups.to(place), signed=True)

    assert_close(*on_both(device, explained), atol=1e-4, rtol=0)


@KINDS
def test_a_seed_governs_the_devices_own_generator_and_leaves_it_as_it_was(device):
    class Noisy(Saliency):
        def attribute(self, inputs, target):
            return super().attribute(inputs, target) + torch.rand(32, device=inputs.device)

    model, x = away()
    with SimulatedDevice(device) as simulated:
        first = metrics.sanity_check(Noisy, model, x[:1], target=0, seed=0)
        torch.rand(3, device=device)
        state = simulated.generator.get_state()
        second = metrics.sanity_check(Noisy, model, x[:1], target=0, seed=0)
    assert repr(first) == repr(second)
    assert torch.equal(simulated.generator.get_state(), state)


def cnn():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return small_resnet().eval()


@KINDS
@may_warn("The data set's classes are not", "A constant map", "At some level")
def test_an_evaluation_of_a_cnn_scores_as_on_the_cpu(device, tmp_path, monkeypatch):
    monkeypatch.setitem(METRICS, "peak", None)
    register_metric("peak", lambda _, x, maps, target: maps.amax((1, 2, 3)), higher_is_better=True)
    folder = kaggle(tmp_path / "imagenet")
    methods = ["mhe:n_samples=48", "coiba:n_updates=2", "gradcam", "integrated-gradients:n_steps=4"]
    scores = ["deletion:steps=4", "sensitivity_n:levels=20,n_sets=8", "road:levels=0.5", "ehr"]

    def scored(name):
        model = load_model(cnn(), size=32, mean=0.5, std=0.25)
        options = {"out": tmp_path / name, "controls": True, "decoders": 0}
        results = evaluate(folder, model, methods, [*scores, "peak"], **options)
        assert (model.device.type, results.failures) == (name, [])
        return table(results)

    with SimulatedDevice(device):
        found = scored(device)
    np.testing.assert_allclose(found, scored("cpu"), atol=2e-2)


@may_warn("No image qualifies")
def test_the_commands_run_on_the_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos(tmp_path / "photos", 8, list("abcd"))
    funnybirds(tmp_path / "birds")
    toy = "--model python:toys:TinyViT --size 16 --mean 0.5 --std 0.25 --traceback"
    birds = toy.replace("toys:TinyViT", "test_devices:bird_model")
    run = f"--class-names photos --decoders 0 {toy}"
    with SimulatedDevice("mps"):
        for command in [
            f"calibrate photos --out statistics {toy}",
            f"explain --method mhe:n_samples=48 coiba saliency --statistics statistics {toy}",
            f"evaluate photos --out scores --method rise:n_samples=32 --limit 2 {run}",
            f"inspect photos --out inspection --per-class 2 --method mhe-e:n_samples=48 {run}",
            f"funnybirds birds --method saliency --limit 1 {birds}",
        ]:
            assert main(command.split()) == 0, command
    assert main(f"calibrate photos --out on-cpu {toy}".split()) == 0
    assert_close(*(load_statistics(name).layers for name in ("statistics", "on-cpu")))


def bird_model():
    return with_classes(3)


def test_an_evaluation_makes_at_most_a_call_an_image(tmp_path):
    folder, model = photos(tmp_path / "photos", 32), Wrapped(TinyViT(patch=8))
    loaded = load_model(model, size=32, transform="imagenet", device="cpu")
    results = evaluate(folder, loaded, "saliency", ["insertion", "deletion", "dis"], out=tmp_path)
    assert (len(results.images), results.failures) == (32, [])
    assert len(model.batches) <= 32


class Cramped(Wrapped):
    def __init__(self, most_rows):
        super().__init__(TinyViT(patch=8).double())
        self.most_rows, self.n_failures = most_rows, 0

    def forward(self, x):
        if len(x) > self.most_rows:
            self.n_failures += 1
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(x)


@pytest.mark.parametrize(
    "work",
    [
        lambda model, x: MHE(model).attribute(x, n_samples=64, grid_size=4, seed=0),
        lambda model, x: CoIBA(model).attribute(x, n_updates=2, seed=0),
        lambda model, x: metrics.deletion(model, x, x, steps=8),
    ],
    ids=["mhe", "coiba", "deletion"],
)
def test_chunks_are_halved_until_they_fit_and_stay_so(work):
    model, x = Cramped(5), X.double()
    found = work(model, x)
    n_failures = model.n_failures
    assert n_failures > 0
    assert_close(found, work(Cramped(10**6), x))
    work(model, x)
    assert model.n_failures == n_failures


def test_a_model_that_cannot_hold_one_row_says_so():
    with pytest.raises(torch.OutOfMemoryError):
        MHE(Cramped(0)).attribute(X.double())


@pytest.mark.parametrize(
    "work",
    [
        lambda model, **dtype: MHEe(model, **dtype).attribute(X, grid_size=3, seed=0),
        lambda model, **dtype: CoIBA(model, **dtype).attribute(X, seed=0),
        lambda model, **dtype: metrics.deletion(model, X, X, steps=8, **dtype),
        lambda model, **dtype: fit_confidence(model, X, X.abs(), **dtype),
    ],
    ids=["mhe", "coiba", "deletion", "fit"],
)
def test_dtype_lowers_the_model_and_nothing_else(work):
    model, seen = TinyViT(patch=8), set()
    expected = work(model)
    model.head.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    found = work(model, dtype="bfloat16")
    assert (seen, found.dtype) == ({torch.bfloat16}, torch.float32)
    assert torch.stack([found.flatten(), expected.flatten()]).corrcoef()[0, 1] > 0.7


def test_an_unknown_dtype_is_refused():
    with pytest.raises(ValueError, match="float32, bfloat16, float16"):
        MHE(nn.Identity(), dtype=torch.int8)


@KINDS
@pytest.mark.parametrize("through_layer", [False, True])
def test_a_text_is_explained_and_scored_on_its_device(device, through_layer):
    def explain_and_score(model, ids):
        explainer = LayerMHE(model, model.embedding) if through_layer else MHE(model)
        record = explainer.explain(ids, PAD, target=1, against=0, seed=0)
        scores = [
            metric(model, ids, record.signed, PAD)
            for metric in (metrics.dis, metrics.deletion, metrics.relevance_gain)
        ]
        return record.effects, *scores

    model, ids = Sentiment(), padded(sentence(4), sentence(15))
    on_host = explain_and_score(model, ids)
    send_away(model, ids)
    with SimulatedDevice(device):
        on_device = explain_and_score(model, ids)
    assert all(map(is_away, on_device))
    assert_close(on_device, on_host, atol=1e-4, rtol=0)
