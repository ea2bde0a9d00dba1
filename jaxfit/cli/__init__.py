"""The `jaxfit` command. JAX and pandas load only once the arguments are understood."""

import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from jaxfit.cli.arguments import parser
from jaxfit.cli.terminal import Exit, tell
from jaxfit.status import FitWarning


def run_process() -> NoReturn:
    """`main` as a whole process, of which collecting JAX's and pandas' objects would be a fifth."""
    gc.set_threshold(1_000_000)
    code = main()
    gc.freeze()
    sys.exit(code)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label must not fail an ASCII terminal
    try:
        args = parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", FitWarning)
            warnings.showwarning = lambda message, *_, **__: tell("warning", message)
            code = importlib.import_module(f"jaxfit.cli.{args.command}").run(args)
        sys.stdout.flush()
        return int(code)
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as `head` does; without this Python complains again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.CLOSED_PIPE
    except Exception as error:
        if os.environ.get("JAXFIT_TRACEBACK"):
            raise
        return int(_report(error))


def _report(error: Exception) -> Exit:
    if isinstance(error, OSError) and error.filename:
        tell("error", f"{error.filename}: {error.strerror}; check the path")
    elif isinstance(error, ValueError | TypeError | OSError | MemoryError):
        tell("error", str(error) or "there is not enough memory; ask for less at a time")
    else:
        tell("internal error", f"{error!r}; set JAXFIT_TRACEBACK=1 to see where, and report it")
        return Exit.INTERNAL_ERROR
    return Exit.BAD_INPUT
