"""Maps as bytes: at the method's own resolution where it has one, in float32, compressed."""

import zlib
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from captum_common.maps import is_constant

_MOST_CELLS = 16  # per axis, of a grid that is looked for in a full-size map
_ROUNDING = 2e-6


class StoredMap(NamedTuple):
    height: int
    width: int
    upsampling: str  # "bilinear" or "bicubic"
    content: bytes

    def values(self) -> Tensor:
        """(height, width)."""
        planes = np.frombuffer(zlib.decompress(self.content), np.uint8).reshape(4, -1)
        floats = planes.T.copy().view("<f4").astype(np.float32)
        return torch.from_numpy(floats).view(self.height, self.width)

    def at_size(self, size: tuple[int, int]) -> Tensor:
        """(1, 1, *size)."""
        values = self.values()[None, None]
        if is_constant(values):  # interpolation would give it a texture of rounding errors
            return values[..., :1, :1].repeat(1, 1, *size)
        return values if values.shape[2:] == size else _upsampled(values, size, self.upsampling)


def store_map(values: Tensor) -> StoredMap:
    """From (h, w)."""
    values, upsampling = _on_own_grid(values.detach().cpu().float())
    # Like bytes together: the exponents compress, though the last digits do not.
    planes = values.contiguous().numpy().astype("<f4").view(np.uint8).reshape(-1, 4).T
    return StoredMap(len(values), values.shape[1], upsampling, zlib.compress(planes.tobytes(), 1))


def _on_own_grid(values: Tensor) -> tuple[Tensor, str]:
    """The coarse grid of which the map is an upsampling, if there is one.

    This serves the methods that offer no `resolution`, whoever wrote them.
    """
    tolerance = _ROUNDING * float(values.abs().max())
    for mode in ("bilinear", "bicubic") if min(values.shape) > 4 * _MOST_CELLS else ():
        exact = values.double()
        down = _shrinking(exact.mean(1) + exact[:, values.shape[1] // 3], mode, 2 * tolerance)
        across = _shrinking(exact.mean(0) + exact[len(values) // 3], mode, 2 * tolerance)
        if down is not None and across is not None:
            cells = (down @ exact @ across.T).float()
            cells[cells.abs() < tolerance] = 0  # ties at zero must stay ties
            again = _upsampled(cells[None, None], (len(values), values.shape[1]), mode)[0, 0]
            if (again - values).abs().max() <= tolerance:
                return cells, mode
    return values, "bilinear"


def _shrinking(profile: Tensor, mode: str, tolerance: float) -> Tensor | None:
    """The matrix from pixels to the fewest cells that can give this profile."""
    for enlarging, shrinking in _candidates(len(profile), mode):
        if (enlarging @ (shrinking @ profile) - profile).abs().max() <= tolerance:
            return shrinking
    return None


@lru_cache(maxsize=4)
def _candidates(length: int, mode: str) -> list[tuple[Tensor, Tensor]]:
    identities = (torch.eye(n, dtype=torch.float64)[None, None] for n in range(2, _MOST_CELLS + 1))
    matrices = [_upsampled(eye, (length, eye.shape[-1]), mode)[0, 0] for eye in identities]
    return [(matrix, matrix.pinverse()) for matrix in matrices]


def _upsampled(values: Tensor, size: tuple[int, int], mode: str) -> Tensor:
    return interpolate(values, size, mode=mode, align_corners=False)
