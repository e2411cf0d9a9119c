"""Optional dependencies."""

import importlib
from typing import Any

_EXTRAS = {
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "open_clip": "clip",
    "pandas": "pandas",
    "pytorch_grad_cam": "cam",
    "ray": "ray",
    "transformers": "hf",
}


def import_extra(module: str) -> Any:
    """The module, or an error with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(
            f"This needs {module}. Install it from a clone of captum-faithful with: "
            f'pip install ".[{_EXTRAS[module]}]"',
            name=module,
        ) from None
