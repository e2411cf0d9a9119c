"""Run the notebooks from top to bottom, each in an empty folder."""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
from nbclient import NotebookClient

HERE = Path(__file__).parent


def execute(path: Path, save: bool) -> None:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        options = {"resources": {"metadata": {"path": folder}}, "record_timing": False}
        NotebookClient(notebook, timeout=1200, coalesce_streams=True, **options).execute()
    for cell in notebook.cells:
        # Progress bars and warnings, which name the paths of the machine that ran it.
        cell.get("outputs", [])[:] = [
            o for o in cell.get("outputs", []) if o.get("name") != "stderr"
        ]
    if save:
        nbformat.write(notebook, path)
    print(f"{path.name} ran", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(HERE.glob("*.ipynb")))
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="with tiny budgets, two at a time")
    mode.add_argument("--save", action="store_true", help="keep the outputs in the notebooks")
    arguments = parser.parse_args()
    if arguments.quick:
        os.environ |= {"CAPTUM_FAITHFUL_QUICK": "1", "OMP_NUM_THREADS": "1"}
    with ThreadPoolExecutor(2 if arguments.quick else 1) as pool:
        list(pool.map(lambda path: execute(path, arguments.save), arguments.notebooks))


if __name__ == "__main__":
    main()
