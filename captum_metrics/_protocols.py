"""The two papers' settings for insertion and deletion."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from captum_common.checks import check_integer, check_positive
from captum_common.maps import along_axes
from captum_common.presets import keyword

ProtocolName = Literal["coiba", "mhe"]


@dataclass(frozen=True, kw_only=True)
class Protocol:
    steps: int = keyword(check_integer)
    kernel_size: int = keyword(check_integer)
    sigma: float = keyword(check_positive)
    zero_padded: bool  # RISE's blur, which the MHE paper took over; otherwise torchvision's
    fill_with_minimum: bool

    def blur(self, images: Tensor) -> Tensor:
        """The images blurred along every spatial axis, whatever their size."""
        if self.kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, not {self.kernel_size}.")
        kernel = self._kernel(self.sigma)
        matrices = [self._matrix(kernel, length) for length in images.shape[2:]]
        return along_axes(images.flatten(0, 1), matrices).reshape(images.shape)

    def _kernel(self, sigma: float) -> Tensor:
        offsets = np.arange(self.kernel_size) - self.kernel_size // 2
        if self.zero_padded:  # a filtered impulse, whose tails fold back: nearly a box
            return torch.from_numpy(gaussian_filter1d((offsets == 0).astype(float), sigma))
        return torch.from_numpy(-0.5 * (offsets / sigma) ** 2).softmax(0)

    def _matrix(self, kernel: Tensor, length: int) -> Tensor:
        radius, pixels = len(kernel) // 2, np.arange(length)
        if self.zero_padded:
            padded = np.pad(pixels, radius, constant_values=length)  # a column that is dropped
        else:
            padded = np.pad(pixels, radius, mode="reflect")
        sources = torch.from_numpy(padded).unfold(0, len(kernel), 1)
        matrix = kernel.new_zeros(length, length + 1)
        return matrix.scatter_add_(1, sources, kernel.expand_as(sources))[:, :length]


PROTOCOLS = {
    "coiba": Protocol(
        steps=28, kernel_size=51, sigma=50.0, zero_padded=False, fill_with_minimum=False
    ),
    "mhe": Protocol(steps=224, kernel_size=11, sigma=5.0, zero_padded=True, fill_with_minimum=True),
}
