"""An ONNX file, run by ONNX Runtime."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..names import import_extra
from .loaded import ModelParts, ModelRequest

_DTYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64"}


class OnnxModel(nn.Module):
    """Takes any batch, channels first, whatever the file wants."""

    is_black_box = True

    def __init__(self, path: Path, output: str = "") -> None:
        super().__init__()
        runtime = import_extra("onnxruntime")
        self._path = path.absolute()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            self._session = runtime.InferenceSession(path, options)
        except Exception as error:  # its errors share no narrower base
            raise ValueError(f"ONNX Runtime cannot load {path}: {error}") from error
        self._input, *others = self._session.get_inputs()
        sizes = [size if isinstance(size, int) and size > 0 else None for size in self._input.shape]
        self._channels_last = len(sizes) == 4 and sizes[1] not in (1, 3) and sizes[3] in (1, 3)
        if self._channels_last:
            sizes.insert(1, sizes.pop())
        if (
            others
            or len(sizes) != 4
            or sizes[1] not in (1, 3, None)
            or self._input.type not in _DTYPES
        ):
            found = ", ".join(f"{one.type} {one.shape}" for one in (self._input, *others))
            raise ValueError(
                f"{path} must take one batch of float images with 1 or 3 channels, but takes "
                f"{found}. Wrap it in a module, and load that as python:module:function."
            )
        self._batch_size = sizes[0]
        self.size = (sizes[2], sizes[3]) if sizes[2] and sizes[3] else None
        self._output = _chosen_output(self._session.get_outputs(), output, path)
        # It stands for the weights wherever a model is recognised by them.
        self.register_buffer("digest", torch.tensor(list(_digest(path))))

    def __reduce__(self) -> tuple[Any, ...]:
        """A session cannot go to another process, which opens the file again."""
        return OnnxModel, (self._path, self._output)

    def forward(self, images: Tensor) -> Tensor:
        rows = images.detach().cpu().movedim(1, 3 if self._channels_last else 1)
        outputs = [self._run(chunk) for chunk in rows.split(self._batch_size or len(rows))]
        return torch.from_numpy(np.concatenate(outputs)).to(images.device)

    def _run(self, rows: Tensor) -> Any:
        filled = rows[torch.arange(self._batch_size or len(rows)) % len(rows)]
        fed = np.ascontiguousarray(filled.numpy(), _DTYPES[self._input.type])
        try:
            return self._session.run([self._output], {self._input.name: fed})[0][: len(rows)]
        except Exception as error:
            raise RuntimeError(str(error)) from error


def _chosen_output(outputs: Sequence[Any], wanted: str, path: Path) -> str:
    names = [output.name for output in outputs if output.type in _DTYPES]
    if (wanted or "logits") in names:
        return wanted or "logits"
    if len(names) == 1 and not wanted:
        return names[0]
    offers = " or ".join(f"onnx:{path}#{name}" for name in names) or "it has none of floats"
    raise ValueError(f"Say which output of {path} holds the scores: {offers}.")


def _digest(path: Path) -> bytes:
    """Return a digest of the file, and of any weights that lie in other files."""
    onnx = import_extra("onnx")
    digest = hashlib.sha256(path.read_bytes())
    if path.suffix.lower() == ".ort":  # ONNX Runtime's own format, which is one file
        return digest.digest()
    for weights in onnx.load(path, load_external_data=False).graph.initializer:
        if weights.external_data:
            onnx.external_data_helper.load_external_data_for_tensor(weights, str(path.parent))
            digest.update(weights.raw_data)
    return digest.digest()


def from_onnx(request: ModelRequest) -> ModelParts:
    if not request.pretrained:
        raise ValueError("An ONNX file holds its own weights. Leave the checkpoint out.")
    file, _, output = request.name.rpartition("#")
    if not file or Path(request.name).is_file():
        file = request.name  # it names no output, and any "#" belongs to the file's name
        output = ""
    model = OnnxModel(Path(file), output)
    return ModelParts(model, None, size=model.size)
