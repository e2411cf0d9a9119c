"""Work in a fresh clone: python3 dev.py demo|test|lint|docs [ARGUMENTS...]

Each task first sets up a virtual environment in .venv, if that is missing or out of date.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
TASKS = {  # the extra that each needs, and its commands; further arguments go to the last
    "demo": ("", ["captum-faithful explain --method mhe --method coiba"]),
    "test": ("dev", ["pytest --numprocesses logical --maxprocesses 4 --dist worksteal"]),
    "lint": ("dev", ["ruff check", "ruff format --check", "mypy", "lint-imports"]),
    "docs": ("dev", ["mkdocs build --strict", "python tutorials/run.py --quick"]),
}


def run(program: str, *arguments: str, folder: Path = ROOT) -> None:
    if code := subprocess.call([PROGRAMS / program, *arguments], cwd=folder):
        sys.exit(code)


def set_up(extra: str) -> None:
    stamp = ENVIRONMENT / f"installed-{extra or 'base'}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Setting up {ENVIRONMENT}; the first time, this takes some minutes.", flush=True)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    run("python", "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]" if extra else ".")
    stamp.write_text(wanted)


def main() -> None:
    task, *more = sys.argv[1:] or [""]
    if task not in TASKS:
        sys.exit(__doc__)
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("captum-faithful needs Python 3.10 or newer.")
    extra, commands = TASKS[task]
    set_up(extra)
    for command in commands[:-1]:
        run(*command.split())
    program, *arguments = commands[-1].split()
    run(program, *arguments, *more, folder=Path.cwd() if task == "demo" else ROOT)


if __name__ == "__main__":
    main()
