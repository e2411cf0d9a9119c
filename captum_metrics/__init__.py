"""The `metrics` package, under a name that a user's own `metrics.py` cannot shadow."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from metrics import *  # noqa: F403
else:
    import importlib.util
    import sys
    from pathlib import Path

    # Loaded by its place on disk, since `import metrics` may find the user's.
    _spec = importlib.util.spec_from_file_location(
        __name__, Path(__file__).parent.with_name("metrics") / "__init__.py"
    )
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
