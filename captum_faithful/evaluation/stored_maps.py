"""Maps as bytes: at the method's own resolution where it has one, in float32, compressed."""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from captum_common.maps import is_constant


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
