"""Models, photos and methods by name: what the command line is made of."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .images import read_image, sample_photo
    from .methods import method_names, register_method
    from .models import LoadedModel, load_model
    from .zero_shot import ZeroShotClassifier

__all__ = [
    "LoadedModel",
    "ZeroShotClassifier",
    "load_model",
    "method_names",
    "read_image",
    "register_method",
    "sample_photo",
]

# Imported on first use, so that `captum-faithful --help` does not wait for torch.
_HOMES = {
    "LoadedModel": "models",
    "ZeroShotClassifier": "zero_shot",
    "load_model": "models",
    "method_names": "methods",
    "read_image": "images",
    "register_method": "methods",
    "sample_photo": "images",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
