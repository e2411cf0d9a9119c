"""This package is the `captum-faithful` command.

The modules that need torch are imported only after the arguments have been parsed, so that `--help`
and usage errors come at once.
"""

import io
import sys
from argparse import Namespace
from collections.abc import Sequence

from .parser import parse
from .terminal import one_line_warnings, print_message

_RESUMABLE_COMMANDS = ("evaluate", "inspect")
# Errors of these types are usually the user's to mend, and their messages say how.
_EXPECTED_ERRORS = (ValueError, TypeError, OSError, ImportError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return its exit status.

    The status is 0 on success, 1 if a part of the work failed, 2 after an error that stopped the
    command, 3 if an inspection exceeds --fail-above, and 130 after Ctrl-C.
    """
    for stream in (sys.stdout, sys.stderr):
        # A file's name may not fit the terminal's encoding.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = parse(argv)
    try:
        with one_line_warnings():
            return _run_command(arguments)
    except KeyboardInterrupt:
        if arguments.command in _RESUMABLE_COMMANDS:
            print_message("interrupted. The same command goes on from here.")
        else:
            print_message("interrupted")
        return 130
    except Exception as error:
        if arguments.traceback:
            raise
        if isinstance(error, _EXPECTED_ERRORS):
            print_message(error)
        else:
            print_message(f"{error!r}. Run with --traceback to see where.")
        return 2


def _run_command(arguments: Namespace) -> int:
    from . import commands, explain

    functions = {
        "explain": explain.run_explain,
        "calibrate": commands.run_calibrate,
        "evaluate": commands.run_evaluate,
        "inspect": commands.run_inspect,
        "funnybirds": commands.run_funnybirds,
        "report": commands.run_report,
    }
    return functions[arguments.command](arguments)
