"""Keeping self-calibration in the user's cache folder, so that only the first command pays."""

import hashlib
import os
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from captum_coiba.calibrated import CalibratedLayers
from captum_common.notices import warn

from ..models.loading import LoadedModel


def cache_folder() -> Path:
    return Path(os.environ.get("CAPTUM_FAITHFUL_CACHE") or user_cache_path("captum-faithful"))


class StatisticsCache:
    """Loads what an earlier command left; `keep` saves what this one has made."""

    def __init__(
        self, explainer: CalibratedLayers, model: LoadedModel, options: Mapping[str, Any]
    ) -> None:
        self._explainer = explainer
        self._path = (
            cache_folder() / f"{_key(type(explainer).__name__, model, options)}.safetensors"
        )
        self._done = self._path.is_file()
        if self._done:
            try:
                explainer.load_statistics(self._path)
            except (OSError, ValueError):
                warn(f"The cached statistics in {self._path} are damaged, and are made again.")
                self._done = False

    def keep(self) -> None:
        if not self._done:
            self._done = True
            try:
                self._explainer.save_statistics(self._path)
            except OSError as error:
                warn(f"The statistics could not be cached ({error}). Set CAPTUM_FAITHFUL_CACHE.")


def _key(method: str, model: LoadedModel, options: Mapping[str, Any]) -> str:
    """Everything that the statistics depend on, every weight included."""
    set_up = (version("captum-faithful"), method, model.name, model._preprocessing, options)
    return hashlib.sha256(repr((set_up, model._digest())).encode(errors="replace")).hexdigest()[:32]
