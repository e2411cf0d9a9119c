"""The calls that Captum's torchvision and CIFAR tutorials make, with only the class changed."""

import numpy as np
import pytest
import torch
from architectures import small_resnet
from captum.attr import IntegratedGradients, NoiseTunnel
from captum.attr import visualization as viz
from matplotlib import pyplot
from torch import nn
from torchvision import transforms
from toys import may_warn
from warned import BASELINE_SUFFICES, ORDER_IGNORED

from captum_coiba import CoIBA
from captum_faithful import read_image, sample_photo
from captum_mhe import MHE

pytestmark = pytest.mark.parametrize("kind", [IntegratedGradients, MHE, CoIBA])


def photo(side):
    steps = [transforms.Resize(side), transforms.CenterCrop(side), transforms.ToTensor()]
    return transforms.Compose(steps)(read_image(sample_photo()))


def channels_last(tensor):
    return np.transpose(tensor.squeeze().cpu().detach().numpy(), (1, 2, 0))


def assert_drawn(figure_and_axes, contrast=0.5):
    figure, axes = figure_and_axes
    assert np.ptp(np.ravel(axes)[-1].images[-1].get_array()) > contrast
    pyplot.close(figure)


@may_warn("CoIBA ignores IntegratedGradients'", "MHE ignores IntegratedGradients'", ORDER_IGNORED)
def test_the_torchvision_tutorial(kind):
    model, pixels = small_resnet().eval(), photo(48)
    x = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(pixels).unsqueeze(0)
    target = torch.topk(model(x).softmax(1), 1).indices.squeeze_()
    explainer, shown = kind(model), {"show_colorbar": True, "use_pyplot": False}
    plain = channels_last(explainer.attribute(x, target=target, n_steps=20))
    picture = channels_last(pixels)
    assert_drawn(
        viz.visualize_image_attr(plain, picture, "heat_map", "positive", outlier_perc=1, **shown),
        contrast=0.25 if kind is CoIBA else 0.5,  # some bits pass everywhere in a random model
    )
    smoothed = NoiseTunnel(explainer).attribute(
        x, nt_samples=2, nt_type="smoothgrad_sq", target=target
    )
    panels = ["original_image", "heat_map"], ["all", "positive"]
    assert_drawn(
        viz.visualize_image_attr_multiple(channels_last(smoothed), picture, *panels, **shown)
    )


class SmallCNN(nn.Module):
    """Like the tutorial's, it pools twice with one module, and flattens with `view`."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 6, 5), nn.Conv2d(6, 16, 5)
        self.pool, self.head = nn.MaxPool2d(2), nn.Linear(400, 10)

    def forward(self, x):
        return self.head(
            self.pool(self.second(self.pool(self.first(x).relu())).relu()).view(-1, 400)
        )


@may_warn("CoIBA has no convergence", "MHE has no convergence", BASELINE_SUFFICES, ORDER_IGNORED)
def test_the_cifar_tutorial(kind):
    net, label = SmallCNN().eval(), torch.tensor([3, 8, 8, 0])[0]
    x = (2 * photo(32) - 1).unsqueeze(0).requires_grad_()
    explainer, given = kind(net), {"target": label, "baselines": x * 0}
    plain, delta = explainer.attribute(x, **given, return_convergence_delta=True)
    assert abs(delta).shape == (1,)
    smoothed = NoiseTunnel(explainer).attribute(
        x, **given, nt_type="smoothgrad_sq", nt_samples=3, stdevs=0.2
    )
    for maps, sign in ((plain, "all"), (smoothed, "absolute_value")):
        both = channels_last(maps), channels_last(x / 2 + 0.5)
        assert_drawn(viz.visualize_image_attr(*both, "blended_heat_map", sign, use_pyplot=False))
