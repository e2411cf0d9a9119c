"""This module takes a model that the user brings: a network, a function, or an ONNX file.

Each becomes an ordinary `nn.Module`, which accepts hooks and batches of any size.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from captum_common.model_state import models_behind
from captum_common.score.classes import declared_output
from captum_common.score.outputs import score_rows

from ..names import find_function, import_extra
from ..tasks.encoders import ZeroShotClassifier
from .loaded import ModelParts, ModelRequest
from .preprocessing import Size

# This maps ONNX's names of the floating-point types to NumPy's.
_ONNX_FLOAT_TYPES = {
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
    "tensor(double)": "float64",
}

# An image is grey or in colour.
_CHANNEL_COUNTS = (1, 3)


def from_python(request: ModelRequest) -> ModelParts:
    """Return the user's network, which is either in the request or named as "module:function".

    That function takes no arguments, and returns the network.
    """
    model = request.network
    if model is None:
        make_model = find_function(request.name)
        model = make_model()
    if not callable(model):
        raise ValueError(f"{request.name} must be a function that returns a torch.nn.Module.")

    accepts_hooks = isinstance(model, nn.Module) and not isinstance(model, torch.jit.ScriptModule)
    network = model if accepts_hooks else Wrapper(model)
    parts = _describe_network(replace(request, network=network))
    class_names = getattr(model, "class_names", None)
    if isinstance(class_names, list | tuple):  # A dict or a set would give no order.
        return parts._replace(class_names=class_names)
    return parts


def from_onnx(request: ModelRequest) -> ModelParts:
    """Return the model in an ONNX file. Its name is the path, or "path#output" for one output."""
    has_checkpoint = not request.pretrained
    if has_checkpoint:
        raise ValueError("An ONNX file holds its own weights. Leave the checkpoint out.")
    path, _, output_name = request.name.rpartition("#")
    # A "#" may also be a part of the file's name.
    names_an_output = bool(path) and not Path(request.name).is_file()
    model = OnnxModel(Path(path), output_name) if names_an_output else OnnxModel(Path(request.name))
    return ModelParts(model, preprocessing=None, size=model.size)


def is_from_timm(network: nn.Module) -> bool:
    """Tell whether timm built this network, without importing timm."""
    return hasattr(network, "pretrained_cfg")


def owner_of_weights(module: nn.Module) -> nn.Module:
    """Return the network that a checkpoint belongs to, which may lie within a `Wrapper`."""
    if isinstance(module, Wrapper):
        networks = models_behind(module.model)
        if len(networks) == 1:
            return networks[0]
    return module


class Wrapper(nn.Module):
    """A wrapper makes an ordinary module of a function or of a TorchScript module.

    Args:
        model: The function or module to call.
        one_at_a_time: Whether to call it on each image alone, and to join the results.
        extract_scores: A function that takes an image's scores from its output before they are
            joined. It is used only with `one_at_a_time`.
    """

    def __init__(
        self,
        model: Callable[[Tensor], Any],
        one_at_a_time: bool = False,
        extract_scores: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.one_at_a_time = one_at_a_time
        self.extract_scores = extract_scores
        self.is_black_box = getattr(model, "is_black_box", False)
        output_kind = declared_output(model)
        if output_kind != "auto":
            self.output_kind = output_kind
        if not isinstance(model, nn.Module):
            # As submodules, the networks that the function calls follow `to` and `state_dict`.
            self.networks = nn.ModuleList(models_behind(model))
        self.training = False

    def forward(self, images: Tensor) -> Any:
        if not self.one_at_a_time:
            return self.model(images)
        return torch.cat([self._scores_of(image) for image in images.split(1)])

    def _scores_of(self, image: Tensor) -> Tensor:
        output = self.model(image)
        if self.extract_scores is not None:
            output = self.extract_scores(output)
        return score_rows(output, 1)


class OnnxModel(nn.Module):
    """This module runs an ONNX file with ONNX Runtime.

    It takes a batch (B, C, H, W) of any length, also if the file has a fixed batch size or takes
    its channels last.

    Args:
        path: The file.
        output_name: The output that holds the scores. By default it is "logits", or the only one.
    """

    is_black_box = True

    def __init__(self, path: Path, output_name: str = "") -> None:
        super().__init__()
        self._path = path.absolute()
        self._session = _open_onnx_session(path)
        self._input = _describe_onnx_input(self._session.get_inputs(), path)
        self._output_name = _choose_onnx_output(self._session.get_outputs(), output_name, path)
        self.size = self._input.size
        # A results file recognises its model by the state dict, which would otherwise be empty.
        self.register_buffer("digest", torch.tensor(list(_onnx_digest(path))))

    def __reduce__(self) -> tuple[Any, ...]:
        """Make another process open the file again, since a session cannot be pickled."""
        return OnnxModel, (self._path, self._output_name)

    def forward(self, images: Tensor) -> Tensor:
        batch = images.detach().cpu()
        if self._input.channels_last:
            batch = batch.movedim(1, 3)
        chunk_size = self._input.batch_size or len(batch)
        outputs = [self._run(chunk, chunk_size) for chunk in batch.split(chunk_size)]
        return torch.from_numpy(np.concatenate(outputs)).to(images.device)

    def _run(self, chunk: Tensor, chunk_size: int) -> np.ndarray:
        """Return the scores of a chunk. A short one is filled up by repeating its images."""
        full_chunk = chunk[torch.arange(chunk_size) % len(chunk)]
        array = np.ascontiguousarray(full_chunk.numpy(), self._input.dtype)
        try:
            (scores,) = self._session.run([self._output_name], {self._input.name: array})
            return scores[: len(chunk)]
        except Exception as error:  # Callers expect a network to fail as PyTorch's do.
            raise RuntimeError(str(error)) from error


class _OnnxInput(NamedTuple):
    """This record describes an ONNX file's input. A size is None if the file leaves it open."""

    name: str
    dtype: str
    channels_last: bool
    batch_size: int | None
    size: Size | None


def _describe_network(request: ModelRequest) -> ModelParts:
    """Have the library that built the user's network describe it, if we know that library.

    Libraries are recognised by their attributes, since each takes seconds to import.
    """
    network = request.network
    if isinstance(network, ZeroShotClassifier):
        clip_parts = _describe_network(replace(request, network=network.clip))
        return clip_parts._replace(module=network, class_names=network.class_names, tokenizer=None)
    if is_from_timm(network):
        from .from_timm import from_timm

        return from_timm(request)
    if hasattr(network, "from_pretrained") and hasattr(network, "name_or_path"):
        from .from_libraries import from_transformers

        return from_transformers(request)
    if hasattr(network, "encode_text") and hasattr(network, "visual"):
        from .from_libraries import from_open_clip

        return from_open_clip(request)
    return ModelParts(network, preprocessing=None)


def _open_onnx_session(path: Path) -> Any:
    onnxruntime = import_extra("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        return onnxruntime.InferenceSession(path, options)
    except Exception as error:  # Its errors share no narrower base class.
        raise ValueError(f"ONNX Runtime cannot load {path}: {error}") from error


def _describe_onnx_input(inputs: Sequence[Any], path: Path) -> _OnnxInput:
    """Describe the file's only input, or raise an error if that is not a batch of images."""
    if len(inputs) != 1:
        raise _unsuitable_inputs_error(inputs, path)
    (image_input,) = inputs
    # ONNX gives a name, None or -1 for a length that it leaves open.
    shape = [
        length if isinstance(length, int) and length > 0 else None for length in image_input.shape
    ]
    if len(shape) != 4 or image_input.type not in _ONNX_FLOAT_TYPES:
        raise _unsuitable_inputs_error(inputs, path)

    channels_last = shape[1] not in _CHANNEL_COUNTS and shape[3] in _CHANNEL_COUNTS
    if channels_last:
        batch_size, height, width, n_channels = shape
    else:
        batch_size, n_channels, height, width = shape
    if n_channels is not None and n_channels not in _CHANNEL_COUNTS:
        raise _unsuitable_inputs_error(inputs, path)
    return _OnnxInput(
        name=image_input.name,
        dtype=_ONNX_FLOAT_TYPES[image_input.type],
        channels_last=channels_last,
        batch_size=batch_size,
        size=(height, width) if height and width else None,
    )


def _unsuitable_inputs_error(inputs: Sequence[Any], path: Path) -> ValueError:
    description = ", ".join(f"{entry.type} {entry.shape}" for entry in inputs)
    return ValueError(
        f"{path} must take one batch of float images with 1 or 3 channels, but takes "
        f"{description}. Wrap it in a module, and load that as python:module:function."
    )


def _choose_onnx_output(outputs: Sequence[Any], requested_name: str, path: Path) -> str:
    """Return the name of the output that holds the scores."""
    names = [output.name for output in outputs if output.type in _ONNX_FLOAT_TYPES]
    preferred_name = requested_name or "logits"
    if preferred_name in names:
        return preferred_name
    if len(names) == 1 and not requested_name:
        return names[0]
    choices = [f"onnx:{path}#{name}" for name in names]
    advice = " or ".join(choices) if choices else "it has none of floats"
    raise ValueError(f"Say which output of {path} holds the scores: {advice}.")


def _onnx_digest(path: Path) -> bytes:
    """Return a digest of the file, and of any weights that it keeps in other files."""
    onnx = import_extra("onnx")
    digest = hashlib.sha256(path.read_bytes())
    if path.suffix.lower() == ".ort":  # ONNX Runtime's own format keeps everything in one file.
        return digest.digest()
    for weights in onnx.load(path, load_external_data=False).graph.initializer:
        if weights.external_data:
            onnx.external_data_helper.load_external_data_for_tensor(weights, str(path.parent))
            digest.update(weights.raw_data)
    return digest.digest()
