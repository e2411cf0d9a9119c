"""The `captum-faithful` command. Nothing heavy is imported until the arguments are known good."""

import io
import sys
from collections.abc import Sequence

from .parser import parse
from .terminal import one_line_warnings, print_message


def main(argv: Sequence[str] | None = None) -> int:
    """0 on success, 1 if some of the work failed, 2 if none could start."""
    for stream in (sys.stdout, sys.stderr):
        # A file's name may not fit the terminal's encoding.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = parse(argv)
    try:
        with one_line_warnings():
            from .commands import COMMANDS

            return COMMANDS[arguments.command](arguments)
    except KeyboardInterrupt:
        resumes = arguments.command in ("evaluate", "inspect")
        print_message("interrupted" + (". The same command goes on from here." if resumes else ""))
        return 130
    except Exception as error:
        if arguments.traceback:
            raise
        expected = isinstance(error, ValueError | TypeError | OSError | ImportError)
        print_message(str(error) if expected else f"{error!r}. Run with --traceback to see where.")
        return 2
