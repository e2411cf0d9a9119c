"""The few tests with pretrained weights."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import captum_metrics as m
from captum_faithful import load_model, read_image, sample_photo
from captum_mhe import MHE

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def resnet():
    return load_model("resnet18.a1_in1k", device="cpu")


def test_mhe_keeps_the_confidence_on_a_photo(resnet):
    x = resnet.preprocess(read_image(sample_photo("coffee")))
    record = MHE(resnet.module).explain(x, n_samples=128, seed=0)
    assert resnet.class_names[record.target] == "espresso"
    assert m.dis(resnet.module, x, record.attribution) <= 0.02
    assert record.area < 0.9


def test_metrics_reproduce_the_authors_values(reference, resnet):
    maps = np.load(reference / "maps.npz")
    for name, figures in json.loads((reference / "figures.json").read_text()).items():
        photo = read_image(reference / "images" / name, upright=False)
        pixels = np.array(photo.resize((224, 224), Image.Resampling.BILINEAR))
        x = resnet._preprocessing.normalisation.apply(torch.tensor(pixels).permute(2, 0, 1) / 255)
        for method in ("mhe", "mhe_pro"):
            arguments = resnet.module, x[None], maps[f"{method}/{name}"][None]
            parts = m.pnn_parts(*arguments)
            ours = {"dis": m.dis(*arguments), "area": m.area(arguments[2]), "pnn": parts.pnn}
            ours |= parts._asdict() | {"average_drop": m.average_drop(*arguments)}
            for key, score in ours.items():
                assert float(score) == pytest.approx(figures[method][key], abs=0.001), (name, key)


def test_the_default_vit_is_googles():
    ours, theirs = (
        load_model(n, device="cpu") for n in ("vit-base", "hf:google/vit-base-patch16-224")
    )
    photo = read_image(sample_photo())
    x = ours.preprocess(photo)
    # The processor resizes with torchvision, and `vit-base` with Pillow.
    assert torch.allclose(x, theirs.preprocess(photo), atol=2.1 / 127.5)
    with torch.no_grad():
        torch.testing.assert_close(ours.module(x), theirs.module(x).logits, atol=1e-3, rtol=0)
