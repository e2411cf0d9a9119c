"""The structural similarity of two maps (Wang et al., IEEE TIP 2004)."""

from typing import Any

import torch
from torch import Tensor

from captum_common.maps import along_axes, min_max, summed_map

_WINDOW, _SIGMA = 11, 1.5
_C1, _C2 = 0.01**2, 0.03**2


def ssim(attributions: Any, others: Any) -> Tensor:
    """The SSIM of two sets of maps, (B,), from -1 to 1. Higher is more alike.

    Both are summed over channels and scaled to [0, 1], and `others` is resized to the first. The
    window is Gaussian, of 11 pixels and sigma 1.5, and the data range is 1.
    """
    first = summed_map(attributions)
    second = summed_map(others, len(first), first.shape[2:])
    if min(first.shape[2:]) < _WINDOW:
        raise ValueError(
            f"SSIM needs maps of {_WINDOW} pixels a side or more, not {tuple(first.shape[2:])}. "
            "Resize them to the images' size."
        )
    kernel = (-0.5 * ((torch.arange(_WINDOW).double() - _WINDOW // 2) / _SIGMA) ** 2).softmax(0)
    windows = [torch.eye(n).double().unfold(0, _WINDOW, 1) @ kernel for n in first.shape[2:]]
    n_values = _WINDOW ** len(windows)
    scores = []
    for pair in zip(first, second, strict=True):
        a, b = (min_max(one.cpu().double())[0] for one in pair)
        mu_a, mu_b, aa, bb, ab = along_axes(torch.stack([a, b, a * a, b * b, a * b]), windows)
        variances = (aa + bb - mu_a**2 - mu_b**2) * n_values / (n_values - 1)
        covariance = (ab - mu_a * mu_b) * n_values / (n_values - 1)
        luminance = (2 * mu_a * mu_b + _C1) / (mu_a**2 + mu_b**2 + _C1)
        scores.append((luminance * (2 * covariance + _C2) / (variances + _C2)).mean())
    return torch.stack(scores).to(first)
