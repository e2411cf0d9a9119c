"""The fast presets on models whose true map is known, over real photos."""

import pytest
import torch
from torch.testing import assert_close
from toys import may_warn

from benchmarks.truths import TRUTHS, Planted, coverage, photo
from captum_metrics import edges
from captum_mhe import MHE, MHEe, MHEPro

KINDS = [MHE, MHEe, MHEPro]
BOTH_PATHS = pytest.mark.parametrize("gradients", [True, False])


def explained(kind, name, gradients, size=64):
    model = Planted(TRUTHS[name], photo("coffee", size))
    return model, kind(model).explain(model.image, target=1, gradients=gradients, seed=0)


@BOTH_PATHS
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "name", ["flat cause", "either suffices", "both needed", "opposition", "corner", "crop"]
)
def test_the_causes_are_on_top(kind, name, gradients):
    model, record = explained(kind, name, gradients)
    assert (
        coverage(record.mask, model.causes + (model.opposition if kind is not MHEe else [])) > 0.85
    )
    elsewhere = ~torch.stack(model.causes + model.opposition).any(0)
    assert record.mask[0, 0, elsewhere].median() < 0.25
    for against in model.opposition:
        assert record.signed[0, 0, against].mean() < -0.2
        assert kind is not MHEe or record.mask[0, 0, against].mean() < 0.05


@BOTH_PATHS
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "size"), [("12 pixels", 224), ("1% of the image", 100)])
def test_a_small_cause_has_the_peak(kind, name, size, gradients):
    model, record = explained(kind, name, gradients, size)
    assert model.causes[0].flatten()[record.mask[0, 0].argmax()]
    assert coverage(record.mask, model.causes) >= 0.5


@BOTH_PATHS
@pytest.mark.parametrize("kind", KINDS)
def test_an_indifferent_model_gets_a_flat_map_and_a_warning(kind, gradients):
    with pytest.warns(UserWarning, match="Every place matters"):
        model, record = explained(kind, "indifferent", gradients)
    assert (record.mask == 1).all()
    both = torch.stack([record.signed[0, 0].flatten(), edges(model.image)[0, 0].flatten()])
    assert both.corrcoef()[0, 1].abs() < 0.25
    assert record.signed.min() > 0
    assert record.signed[..., 16:48, 16:48].mean() < 1.2 * record.signed.mean()


@may_warn("The map could not be fitted")
@pytest.mark.parametrize("kind", KINDS)
def test_two_photos_with_the_same_readings_get_the_same_map(kind):
    def mask_of(name):
        image = photo(name, 64)
        weights = torch.linspace(-1, 3, 64) * torch.linspace(0, 2, 64)[:, None]

        def model(x):  # it sees which pixels are whole, and so has no rounding of the photo's
            return 7 * ((x == image).all(1) * weights).mean((1, 2)) - 5

        return kind(model).explain(image, 0.0, target=1, n_samples=200, seed=0).mask

    first = mask_of("cat")
    assert first[..., 40:, 40:].mean() > first[..., :20, :20].mean() + 0.3
    assert_close(first, mask_of("coffee"), atol=0, rtol=0)
