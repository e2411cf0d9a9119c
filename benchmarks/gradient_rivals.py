"""These are MHE's rivals that use gradients. Each turns a model and one image into a map (H, W)."""

import torch
from captum.attr import IntegratedGradients
from torch import Tensor, nn
from torchvision.transforms.functional import gaussian_blur

from captum_faithful.cam import GradCAM

# These are the defaults that the authors of Group-CAM have published.
_N_GROUPS = 32
_NOISE_QUANTILE = 0.7
_BLUR_KERNEL = 51
_BLUR_SIGMA = 50.0


def grad_cam(network: nn.Module, image: Tensor) -> Tensor:
    return GradCAM(network).attribute(image)[0, 0]


def integrated_gradients(network: nn.Module, image: Tensor) -> Tensor:
    """Return Captum's map with its defaults, summed over the channels."""
    target = int(network(image).argmax())
    return IntegratedGradients(network).attribute(image, target=target)[0].sum(0).detach().float()


def group_cam(network: nn.Module, image: Tensor) -> Tensor:
    """Return the map of Group-CAM (Zhang, Rao and Yang, 2021), for one of timm's CNNs.

    GradCAM's weighted channels are summed in groups, and each group's sum is a mask. The map adds
    the masks up, each weighted by how far it raises the confidence above the blurred image's.
    """
    with torch.enable_grad():
        activations = network.forward_features(image).detach().requires_grad_()
        logits = network.forward_head(activations)[0]
        target = int(logits.argmax())
        (gradients,) = torch.autograd.grad(logits[target], activations)

    with torch.no_grad():
        weighted = (gradients.mean((2, 3), keepdim=True) * activations)[0]
        groups = weighted.unflatten(0, (_N_GROUPS, -1)).sum(1).relu()
        values = groups.flatten(1)
        values = values * (values > values.quantile(_NOISE_QUANTILE, dim=1, keepdim=True))
        values = values / values.amax(1, keepdim=True).clamp(min=1e-12)
        masks = nn.functional.interpolate(
            values.view_as(groups)[:, None], image.shape[2:], mode="bilinear"
        )
        blurred = gaussian_blur(image, _BLUR_KERNEL, _BLUR_SIGMA)
        blends = torch.lerp(blurred, image, masks)
        confidences = network(torch.cat([blurred, blends])).softmax(1)[:, target]
        rises = (confidences[1:] - confidences[0]).relu()
        return (rises.view(-1, 1, 1) * masks[:, 0]).sum(0)
