"""What matters on a GPU, shown without one: few calls, few waits, no tensor in the wrong place."""

import pytest
import torch
from layouts import photos
from test_contract import CASES
from torch import nn
from torch.testing import assert_close
from toys import TinyViT, Wrapped, images, may_warn
from warned import SELF_CALIBRATED, WEAK_EVIDENCE

import captum_metrics as metrics
from benchmarks.counting import ScalarReads, SimulatedDevice, counted, is_away, send_away
from captum_coiba import CoIBA
from captum_faithful import evaluate, load_model
from captum_mhe import MHE, MHEe, fit_confidence

pytestmark = may_warn(*WEAK_EVIDENCE, SELF_CALIBRATED)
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


@pytest.mark.parametrize("name", CASES)
def test_a_method_keeps_its_tensors_on_the_device(name):
    (kind, options), (model, x) = CASES[name], away()
    with SimulatedDevice():
        found = kind(model).attribute(x[:2], target=[1, 2], **options, seed=0)
    assert is_away(found)
    expected = kind(TinyViT(patch=8)).attribute(X[:2], target=[1, 2], **options, seed=0)
    assert_close(found, expected, atol=1e-3 * float(expected.abs().max()), rtol=0)


@pytest.mark.parametrize(("name", "options"), MODEL_METRICS.items())
def test_a_metric_keeps_its_tensors_on_the_device_and_waits_a_few_times(name, options):
    (model, x), metric = away(), getattr(metrics, name)
    with counted(model, SimulatedDevice()) as counts:
        found = metric(model, x, x.abs(), **options)
    assert counts["calls"] <= 4
    assert counts["reads"] <= 10
    assert_close(found, metric(TinyViT(patch=8), X, X.abs(), **options), atol=1e-4, rtol=0)


@pytest.mark.parametrize("reads", [ScalarReads, SimulatedDevice])
@pytest.mark.parametrize(("options", "calls"), [({"perturbations_per_eval": 4096}, 16), ({}, 26)])
def test_the_calls_and_reads_of_mhe(options, calls, reads):
    model, x = away()
    with counted(model, reads()) as counts:
        MHE(model).attribute(x, seed=0, **options)
    assert counts["rows"] > 8 * 500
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
