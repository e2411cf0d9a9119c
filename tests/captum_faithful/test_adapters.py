"""Our explainers inside Quantus and `grad-cam`, and our metrics against theirs."""

import numpy as np
import pytest
import quantus
import torch
from pytorch_grad_cam.metrics.arcc import ARCC
from pytorch_grad_cam.metrics.cam_mult_image import DropInConfidence, IncreaseInConfidence
from pytorch_grad_cam.metrics.road import ROADMostRelevantFirst
from pytorch_grad_cam.utils.model_targets import ClassifierOutputSoftmaxTarget
from toys import TinyViT, images, may_warn
from warned import ORDER_IGNORED, WEAK_EVIDENCE

import captum_metrics as m
from captum_coiba import CoIBA
from captum_faithful.adapters import grad_cam_method, quantus_explain_func, to_grayscale_cam
from captum_mhe import MHE

X, LABELS = images(6), [0, 1, 2, 3, 0, 1]
TARGETS = [ClassifierOutputSoftmaxTarget(label) for label in LABELS]


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (quantus.PointingGame, m.pointing_game),
        (quantus.RelevanceMassAccuracy, m.energy_pointing_game),
    ],
)
def test_localisation_through_quantus_is_ours(theirs, ours):
    model, masks = TinyViT(), torch.zeros(6, 1, 16, 16)
    masks[::2, ..., :8] = masks[1::2, ..., 8:] = 1
    found = theirs(disable_warnings=True)(
        model=model,
        x_batch=X.numpy(),
        y_batch=np.array(LABELS),
        s_batch=masks.numpy(),
        explain_func=quantus_explain_func("mhe:n_samples=48,output=logits", grid_size=4),
        explain_func_kwargs={"seed": 1},
        device="cpu",
    )
    expected = ours(
        MHE(model).attribute(X, target=LABELS, n_samples=48, grid_size=4, seed=1), masks
    )
    assert expected.std() > 0
    assert np.allclose(found, expected, atol=1e-5)


@may_warn(ORDER_IGNORED)
def test_quantus_gets_the_maps_of_the_copies_that_it_randomises():
    metric = quantus.MPRT(disable_warnings=True, layer_order="bottom_up", skip_layers=True)
    found = metric(
        model=TinyViT(),
        x_batch=X[:1].numpy(),
        y_batch=np.array([1]),
        explain_func=quantus_explain_func(CoIBA, seed=0, n_updates=2),
    )
    assert found.pop("original")[0] == pytest.approx(1)
    assert list(found.values())[-1][0] < 0.95


def test_drop_and_increase_agree_with_grad_cams():
    model, maps = TinyViT(), images(6, (3, 4, 4), seed=1)
    cams = to_grayscale_cam(maps, (16, 16))
    confidences = model(X).softmax(1)[range(6), LABELS].detach()
    drop, increase = (
        f(model, X, maps, target=LABELS) for f in (m.average_drop, m.average_increase)
    )
    assert 0 < increase.sum() < 6
    assert np.allclose(DropInConfidence()(X, cams, TARGETS, model), drop * confidences, atol=1e-6)
    assert np.array_equal(IncreaseInConfidence()(X, cams, TARGETS, model), increase)


def test_road_agrees_with_grad_cams_without_noise():
    model, maps = TinyViT(), torch.stack([torch.randperm(256).view(16, 16) for _ in X]).float()
    metric = ROADMostRelevantFirst(75)
    metric.perturbation.imputer.noise = 0
    change = metric(X, to_grayscale_cam(maps), TARGETS, model)
    ours = m.road(model, X, maps, target=LABELS, levels=[0.25], noise=0, score="confidence")
    assert np.allclose(
        ours[:, 0] - model(X).softmax(1)[range(6), LABELS].detach(), change, atol=1e-5
    )


@may_warn(*WEAK_EVIDENCE)
def test_arcc_can_call_an_explainer_again():
    model, x = TinyViT(), X[:2]
    method = grad_cam_method(MHE(model), n_samples=48, seed=0)
    cams = method(x, TARGETS[:2])
    assert np.allclose(cams, MHE(model).attribute(x, target=[0, 1], n_samples=48, seed=0)[:, 0])
    scores = ARCC(method)(x, cams, TARGETS[:2], model)
    assert np.all((np.asarray(scores) > 0) & (np.asarray(scores) <= 1))
