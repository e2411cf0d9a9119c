"""Keeping self-calibration in the user's cache folder, so that only the first command pays."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from captum_coiba.calibrated import CalibratedLayers
from captum_common.identity import product_digest, weights_digest
from captum_common.warnings import CalibrationWarning, warn

from ..models.loaded import LoadedModel


def cached_path(model: LoadedModel, *details: Any) -> Path:
    """Return a place for what depends on this product's code, this model and the details."""
    folder = Path(os.environ.get("CAPTUM_FAITHFUL_CACHE") or user_cache_path("captum-faithful"))
    fed = model.size, model.mean, model.std, model.dtype, model.output
    key = product_digest(), model.name, weights_digest(model.module), fed, details
    return folder / hashlib.sha256(repr(key).encode(errors="replace")).hexdigest()[:32]


class StatisticsCache:
    """Loads what an earlier command left; `keep` saves what this one has made."""

    def __init__(
        self, explainer: CalibratedLayers, model: LoadedModel, options: Mapping[str, Any]
    ) -> None:
        self._explainer = explainer
        place = cached_path(model, type(explainer).__name__, options)
        self._path = place.with_suffix(".safetensors")
        self._done = self._path.is_file()
        if self._done:
            try:
                explainer.load_statistics(self._path)
            except (OSError, ValueError):
                warn(
                    CalibrationWarning(
                        f"The cached statistics in {self._path} are damaged, and are made again."
                    )
                )
                self._path.unlink(missing_ok=True)
                self._done = False

    def keep(self) -> None:
        if not self._done:
            self._done = True
            try:
                self._explainer.save_statistics(self._path)
            except (OSError, ValueError) as error:
                warn(
                    CalibrationWarning(
                        f"The statistics could not be cached ({error}). Set CAPTUM_FAITHFUL_CACHE."
                    )
                )
