"""A model that remembers its outputs on disk, so that another estimator is tried for free."""

import hashlib
import sqlite3
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


class CachedModel:
    """Wraps a function from images to float32 logits. Use one file per model."""

    def __init__(self, model: Callable[[Tensor], Tensor], path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.n_queries = 0
        self._model = model
        self._store = sqlite3.connect(path, timeout=120)
        self._store.execute("PRAGMA journal_mode=WAL")
        self._store.execute("PRAGMA synchronous=NORMAL")
        self._store.execute("CREATE TABLE IF NOT EXISTS outputs (key BLOB PRIMARY KEY, row BLOB)")

    def __call__(self, images: Tensor) -> Tensor:
        self.n_queries += len(images)
        # Adding zero turns -0.0 into 0.0, which would otherwise hash differently.
        keys = [hashlib.sha1((image + 0.0).contiguous().numpy()).digest() for image in images]
        rows = [self._look_up(key) for key in keys]
        if missing := [index for index, row in enumerate(rows) if row is None]:
            with torch.no_grad():
                outputs = self._model(images[missing])
            with self._store:
                for index, output in zip(missing, outputs, strict=True):
                    rows[index] = output.numpy().tobytes()
                    entry = (keys[index], rows[index])
                    self._store.execute("INSERT OR IGNORE INTO outputs VALUES (?, ?)", entry)
        return torch.from_numpy(np.stack([np.frombuffer(row or b"", np.float32) for row in rows]))

    def _look_up(self, key: bytes) -> bytes | None:
        found = self._store.execute("SELECT row FROM outputs WHERE key = ?", (key,)).fetchone()
        return found[0] if found else None
