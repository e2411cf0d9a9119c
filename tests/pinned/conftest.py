"""What a release did, as stored values. A change of structure must leave these tests as they are.

`pytest tests/pinned -n0` with CAPTUM_FAITHFUL_PIN=1 stores the values that are missing. It never
replaces one: to change a fast preset on purpose, delete its file first.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

VALUES = Path(__file__).with_name("values")


@pytest.fixture
def stored():
    def stored(group, name, found):
        path = VALUES / f"{group}.json"
        known = json.loads(path.read_text()) if path.exists() else {}
        if name not in known and os.environ.get("CAPTUM_FAITHFUL_PIN"):
            known[name] = json.loads(json.dumps(found))
            lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in known.items())
            path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        return known[name]

    return stored


@pytest.fixture
def check_numbers(stored):
    """The toys' weights are drawn in float32, whose last bit may differ between processors."""

    def check(group, name, arrays, tolerance=1e-5):
        found = {key: np.asarray(value, dtype=float).ravel() for key, value in arrays.items()}
        short = {key: [float(f"{v:.8g}") for v in values] for key, values in found.items()}
        for key, expected in stored(group, name, short).items():
            scale = np.nan_to_num(np.abs(expected)).max()
            np.testing.assert_allclose(found[key], expected, 0, tolerance * scale, err_msg=key)

    return check
