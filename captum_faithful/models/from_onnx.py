"""An ONNX file, run by ONNX Runtime."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..extras import import_extra
from .parts import ModelParts, ModelRequest
from .preprocessing import plain

_DTYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64"}
_CROP = 0.875  # of the resized image, as is usual on ImageNet


class OnnxModel(nn.Module):
    """Takes any batch, channels first, whatever the file wants. Gives the first output."""

    is_black_box = True

    def __init__(self, path: Path) -> None:
        super().__init__()
        runtime, digest = import_extra("onnxruntime"), hashlib.sha256(path.read_bytes()).digest()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            self._session = runtime.InferenceSession(path, options)
        except Exception as error:  # its errors share no narrower base
            raise ValueError(f"ONNX Runtime cannot load {path}: {error}") from error
        self._input, *others = self._session.get_inputs()
        sizes = [size if isinstance(size, int) and size > 0 else None for size in self._input.shape]
        self._channels_last = len(sizes) == 4 and sizes[1] not in (1, 3)
        if self._channels_last:
            sizes.insert(1, sizes.pop())
        if others or len(sizes) != 4 or sizes[1] not in (1, 3) or self._input.type not in _DTYPES:
            found = ", ".join(f"{one.type} {one.shape}" for one in (self._input, *others))
            raise ValueError(
                f"{path} must take one batch of float images with 1 or 3 channels, but takes "
                f"{found}. Wrap it in a module, and load that as python:module:function."
            )
        self._batch_size = sizes[0]
        self.n_channels, self.size = sizes[1] or 3, (sizes[2] or 224, sizes[3] or 224)
        # It stands for the weights wherever a model is recognised by them.
        self.register_buffer("digest", torch.tensor(list(digest)))

    def forward(self, images: Tensor) -> Tensor:
        rows = images.detach().cpu().movedim(1, 3 if self._channels_last else 1)
        outputs = [self._run(chunk) for chunk in rows.split(self._batch_size or len(rows))]
        return torch.from_numpy(np.concatenate(outputs)).to(images.device)

    def _run(self, rows: Tensor) -> Any:
        filled = rows[torch.arange(self._batch_size or len(rows)) % len(rows)]
        fed = np.ascontiguousarray(filled.numpy(), _DTYPES[self._input.type])
        try:
            return self._session.run(None, {self._input.name: fed})[0][: len(rows)]
        except Exception as error:
            raise RuntimeError(str(error)) from error


def from_onnx(request: ModelRequest) -> ModelParts:
    if not request.pretrained:
        raise ValueError("An ONNX file holds its own weights. Leave the checkpoint out.")
    model = OnnxModel(Path(request.name))
    resize = round(model.size[0] / _CROP) if model.size[0] == model.size[1] else model.size
    return ModelParts(model, plain(model.size, resize, n_channels=model.n_channels))
