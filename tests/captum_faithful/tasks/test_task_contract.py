"""What holds for every task, with every kind of explainer and metric."""

import pytest
import torch
from captum.attr import NoiseTunnel
from matplotlib import pyplot
from scenes import GREEN, RED, TASKS, assert_found, scene
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from toys import caught, count, may_warn, snapshot
from warned import ORDER_IGNORED, TRAINING_MODE, WEAK_EVIDENCE

import captum_metrics as metrics
from captum_coiba import CoIBA
from captum_mhe import MHE, MHEe, MHEPro
from captum_mhe.baselines import RISE

OPTIONS = {MHE: {"n_samples": 128, "grid_size": 4}, CoIBA: {}}
OPTIONS |= {MHEe: OPTIONS[MHE], MHEPro: {"n_samples": 256}}
PAIRS = [(name, kind) for name in TASKS for kind in OPTIONS]
FAMILIES = [(name, kind) for name, kind in PAIRS if kind in (MHE, CoIBA)]
BLACK_BOXES = ["value", "similarity", "detections", "region"]


def make(name, square=0, disguise=lambda model: model):
    toy, as_task = TASKS[name]
    return as_task(disguise(toy()), square)


def explain(name, kind, square=0, disguise=lambda model: model, **options):
    task, column = make(name, square, disguise)
    return kind(task).attribute(scene(), target=column, seed=0, **OPTIONS[kind], **options)


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
@pytest.mark.parametrize(("name", "kind"), PAIRS)
def test_the_planted_cause_is_found_and_the_other_is_not(name, kind):
    # The other square lowers a cosine, and MHE's mask keeps such evidence against.
    options = {"signed": True} if name == "similarity" and kind in (MHE, MHEPro) else {}
    assert_found(explain(name, kind, 0, **options).relu(), RED, GREEN)
    assert_found(explain(name, kind, 1, **options).relu(), GREEN, RED)


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
@pytest.mark.parametrize(("name", "kind"), FAMILIES)
def test_chunks_grad_modes_and_batch_mates_change_nothing(name, kind):
    expected = explain(name, kind)
    assert expected.shape == scene().shape
    assert not expected.requires_grad
    model = TASKS[name][0]()
    with torch.inference_mode():
        assert torch.equal(explain(name, kind, disguise=lambda _: model), expected)
    task, column = make(name)
    options = {"target": column, "seed": 0, "internal_batch_size": 5, **OPTIONS[kind]}
    both = NoiseTunnel(kind(task)).attribute(
        torch.cat([scene(0.7), scene()]), nt_samples=1, stdevs=0.0, **options
    )
    assert_close(both[1:], expected, atol=1e-3, rtol=1e-3)


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED, TRAINING_MODE)
@pytest.mark.parametrize(("name", "kind"), FAMILIES)
def test_the_model_is_left_as_found(name, kind):
    model = TASKS[name][0]().train()
    before = snapshot(model)
    explain(name, kind, disguise=lambda _: model)
    assert snapshot(model) == before


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize("name", BLACK_BOXES)
def test_a_function_that_returns_numpy_gives_the_same_map(name):
    def remote(model):
        return lambda x: tree_map_only(torch.Tensor, lambda t: t.detach().numpy(), model(x))

    def detached(model):
        return lambda x: model(x.detach())

    assert torch.equal(explain(name, MHE, disguise=remote), explain(name, MHE, disguise=detached))


@pytest.mark.parametrize("name", TASKS)
def test_the_metrics_prefer_the_true_map(name):
    (task, column), x = make(name), scene()
    true, false = x[:, :1] + 0.01 * torch.rand(32, 32), x[:, 1:2] + 0.01 * torch.rand(32, 32)
    for metric, sign in [
        ("insertion", 1),
        ("deletion", -1),
        ("relevance_gain", 1),
        ("dis", -1),
    ]:
        one, other = (getattr(metrics, metric)(task, x, m, target=column) for m in (true, false))
        assert sign * one > sign * other, metric


@pytest.mark.parametrize("name", TASKS)
def test_rise_peaks_on_the_cause(name):
    task, column = make(name)
    heat = RISE(task).attribute(scene(), target=column, seed=0, n_samples=400, grid_size=4)
    assert heat[RED].max() == heat.max()


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize("name", ["similarity", "detections", "answer"])
def test_one_run_explains_every_column_and_each_gets_a_panel(name):
    task, columns = make(name)[0], [make(name, square)[1] for square in (0, 1)]
    with caught() as texts:
        records = MHE(task).explain_classes(scene(), columns, seed=0, **OPTIONS[MHE])
    assert not count(texts, "no signal")
    # The mask also keeps the other square, where that lowers a cosine.
    assert_found(records[0].signed.relu(), RED, GREEN)
    assert_found(records[1].signed.relu(), GREEN, RED)
    drawn = [axis.images[-1].get_array() for axis in task.plot(records).axes if axis.images[1:]]
    pyplot.close("all")
    draws_evidence = name in ("similarity", "detections")
    shown = records[1].signed if draws_evidence else records[1].attribution
    assert_close(torch.tensor(drawn[1].data), shown[0, 0])
