"""The picture of the explained image is the image on which the confidence was measured."""

import pytest
import torch
from matplotlib import pyplot
from torch.testing import assert_close
from toys import may_warn
from warned import WEAK_EVIDENCE

from captum_mhe import MHEe

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
# Each transform comes with its inverse.
TRANSFORMS = {
    "none": (lambda photo: photo, lambda x: x),
    "imagenet": (lambda photo: (photo - MEAN) / STD, lambda x: x * STD + MEAN),
    "bgr bytes": (lambda photo: 255 * photo.flip(0), lambda x: x.flip(0) / 255),
    "centred bytes": (lambda photo: 255 * photo - 120, lambda x: (x + 120) / 255),
}


def drawn_and_scored(photo, transform, baselines=None):
    preprocess, undo = TRANSFORMS[transform]
    x = preprocess(photo)[None]

    def model(images):
        logit = 6 * (images * x)[..., :4, :4].mean((1, 2, 3)) / x[..., :4, :4].square().mean() - 4
        return torch.stack([torch.zeros_like(logit), logit], 1)

    record = MHEe(model).explain(x, baselines, target=1, seed=0)
    assert record.area < 0.5
    figure = record.plot(image=photo)
    drawn = torch.tensor(figure.axes[2].images[0].get_array().data).permute(2, 0, 1)
    pyplot.close(figure)
    return drawn.float(), undo(record.explained_input[0])


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize("baselines", [None, 0.1])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_hidden_pixels_have_the_baselines_colour(transform, baselines):
    drawn, scored = drawn_and_scored(torch.rand(3, 16, 16), transform, baselines)
    assert_close(drawn, scored, atol=1e-4, rtol=0)


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_grey_photo_is_hidden_with_a_grey_as_bright_as_the_baseline(transform):
    drawn, scored = drawn_and_scored(torch.rand(1, 16, 16).expand(3, -1, -1), transform)
    assert_close(drawn, scored.mean(0).expand_as(drawn), atol=0.05, rtol=0)
