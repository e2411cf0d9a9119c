"""Maps as bytes: at the method's own resolution where it has one, in float32, compressed."""

import zlib
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from captum_common.maps import is_constant

_MOST_CELLS = 16  # per axis, of a grid that is looked for in a full-size map
_ROUNDING = 2e-6


class NativeMap(NamedTuple):
    values: Tensor  # (h, w), float32
    upsampling: str  # "bilinear" or "bicubic"

    def at_size(self, size: tuple[int, int]) -> Tensor:
        """(1, 1, *size)."""
        values = self.values[None, None]
        if values.shape[2:] == size:
            return values
        if is_constant(values):  # interpolation would give it a texture of rounding errors
            return values[..., :1, :1].repeat(1, 1, *size)
        return interpolate(values, size, mode=self.upsampling, align_corners=False)


class StoredMap(NamedTuple):
    """The content is a zlib stream of four planes: every value's lowest byte, then its next..."""

    height: int
    width: int
    upsampling: str
    content: bytes

    def unpack(self) -> NativeMap:
        planes = np.frombuffer(zlib.decompress(self.content), np.uint8).reshape(4, -1)
        floats = np.stack(list(planes), axis=1).view("<f4").astype(np.float32, copy=False)
        return NativeMap(torch.from_numpy(floats).view(self.height, self.width), self.upsampling)


def pack(native: NativeMap) -> StoredMap:
    floats = native.values.contiguous().numpy().astype("<f4", copy=False)
    planes = floats.view(np.uint8).reshape(-1, 4).T.tobytes()
    packer = zlib.compressobj(strategy=zlib.Z_RLE)  # twice as fast, and hardly larger
    height, width = floats.shape
    return StoredMap(height, width, native.upsampling, packer.compress(planes) + packer.flush())


def on_own_grid(values: Tensor) -> NativeMap:
    """The coarse grid of which the map, (h, w), is an upsampling; or else the map itself.

    This serves the methods that offer no `resolution`, whoever wrote them.
    """
    values = values.detach().cpu().float()
    height, width = values.shape
    if min(height, width) > 4 * _MOST_CELLS:
        tolerance = _ROUNDING * float(values.abs().max())
        for mode in ("bilinear", "bicubic"):
            down = _shrinking(values[:, :: width // 8], mode, tolerance)
            across = None if down is None else _shrinking(values[:: height // 8].T, mode, tolerance)
            if down is not None and across is not None:
                cells = (down @ values.double() @ across.T).float()
                found = NativeMap(cells * (cells.abs() > tolerance), mode)  # zeros stay tied
                if (found.at_size((height, width)) - values).abs().max() <= tolerance:
                    return found
    return NativeMap(values, "bilinear")


def _shrinking(lines: Tensor, mode: str, tolerance: float) -> Tensor | None:
    """The matrix from pixels to the fewest cells that can give these columns' mean."""
    enlarging, shrinking = _candidates(len(lines), mode)
    profile = lines.double().mean(1, keepdim=True)
    errors = (enlarging @ (shrinking @ profile) - profile).abs().amax((1, 2))
    fitting = (errors <= tolerance).nonzero()[:, 0].tolist()
    return shrinking[fitting[0], : fitting[0] + 1] if fitting else None


@lru_cache(maxsize=4)
def _candidates(length: int, mode: str) -> tuple[Tensor, Tensor]:
    """For 1, 2, 3... cells, the upsampling matrix and its inverse, padded to one size."""
    matrices = []
    for n in range(1, _MOST_CELLS + 1):
        matrix = interpolate(torch.eye(n).double()[None, None], (length, n), mode=mode)[0, 0]
        matrices.append(pad(matrix, (0, _MOST_CELLS - n)))
    return torch.stack(matrices), torch.stack(matrices).pinverse()
