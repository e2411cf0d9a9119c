"""The CAM wrappers against the `grad-cam` package used by hand, and against its pitfalls."""

import numpy as np
import pytest
import pytorch_grad_cam as theirs
import torch
from architectures import ARCHITECTURES, small_resnet
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch.testing import assert_close
from toys import TinyViT, Wrapped, images, may_warn
from warned import TRAINING_MODE

from captum_common.maps import min_max, resize
from captum_faithful import cam

X = images(2, (3, 96, 160))


def as_grid(tokens):
    return tokens[:, 1:].mT.unflatten(2, (24, 40))


def by_hand(name, model, layer, reshape, targets):
    explainer = getattr(theirs, name)(model, [layer], reshape)
    if name == "FinerCAM":
        rows = [explainer(X[i : i + 1], None, target_idx=c) for i, c in enumerate(targets)]
        return torch.from_numpy(np.concatenate(rows))
    return torch.from_numpy(explainer(X, [ClassifierOutputTarget(c) for c in targets]))


@pytest.mark.parametrize("kind", ["cnn", "vit"])
@pytest.mark.parametrize("name", cam.__all__)
def test_the_maps_are_those_of_the_package(name, kind):
    model = small_resnet().eval() if kind == "cnn" else TinyViT()
    layer, reshape = (model.layer4, None) if kind == "cnn" else (model.blocks[-1].norm1, as_grid)
    explainer, targets = getattr(cam, name)(model), [1, 3]
    found = explainer.attribute(X, target=targets, internal_batch_size=3)[:, 0]
    expected = by_hand({"KPCACAM": "KPCA_CAM"}.get(name, name), model, layer, reshape, targets)
    signed = explainer.attribute(X, target=targets, signed=True, resolution="layer")
    mirrored = min_max(resize((-signed).relu(), X.shape[2:]))[:, 0]
    assert expected.max() > 0.99
    for ours, other_sign, wanted in zip(found, mirrored, expected, strict=True):
        if "Eigen" in name or "PCA" in name:  # theirs has either sign
            ours = min(ours, other_sign, key=lambda one: (one - wanted).abs().max())
        assert_close(ours, wanted, atol=5e-3, rtol=0)


def test_gradcam_by_its_formula():
    model = small_resnet().eval()
    activations = model.forward_features(X)
    expected = (model.fc.weight[5].view(-1, 1, 1) / 15 * activations).sum(1, keepdim=True)
    found = cam.GradCAM(model).attribute(X, target=5, signed=True, resolution="layer")
    assert_close(found, expected.detach())


@pytest.mark.parametrize("kind", [cam.EigenCAM, cam.KPCACAM, cam.EigenGradCAM])
@pytest.mark.parametrize("polarity", [1, -1])
def test_components_never_come_out_inverted(kind, polarity):
    first = torch.nn.Conv2d(3, 4, 4, 4, bias=False)
    torch.nn.init.constant_(first.weight, 0.02 * polarity)
    model = Wrapped(torch.nn.Sequential(first), lambda z: polarity * z.mean((2, 3))).eval()
    x = 0.01 * images(1)
    x[..., 4:8, 8:12] += 1
    found = kind(model, output="logits").attribute(x, resolution="layer")
    assert found[0, 0, 1, 2] == 1
    assert found.sum() < 1.1


@may_warn(TRAINING_MODE)
@pytest.mark.parametrize("name", ["transformers ViT", "timm Swin", "open_clip", "timm ConvNeXt"])
def test_the_layer_is_found(name):
    architecture = ARCHITECTURES[name]
    explainer, x = cam.HiResCAM(architecture.build()), images(1, (3, *architecture.size))
    found = explainer.attribute(x, signed=True, resolution="layer")
    assert found.shape[2:] == ((2, 4) if "timm" in name else architecture.grid)
    assert found.std() > 0


def test_the_last_blocks_output_warns_and_scorecam_is_quiet(capsys):
    with pytest.warns(UserWarning, match="choose an earlier layer"):
        assert not cam.GradCAM(TinyViT(), "blocks.2").attribute(images()).any()
    cam.ScoreCAM(TinyViT()).attribute(images())
    assert capsys.readouterr().err == ""
    with pytest.raises(ValueError, match="takes one layer"):
        cam.GradCAM(TinyViT(), ["blocks.0", "blocks.1"]).attribute(images())


def test_a_last_stage_whose_tokens_see_the_whole_image_is_still_the_default():
    found = cam.GradCAM(small_resnet().eval()).attribute(
        X[..., :64, :64], signed=True, resolution="layer"
    )
    assert found.shape[2:] == (2, 2)
