"""The command line. Results go to standard output; progress, warnings and errors do not."""

import atexit
import gc
import logging
import os
import sys

import click

from .._support.errors import DefragError, printable
from .commands import commands


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"defrag: {printable(record.getMessage())}"


def main() -> None:
    # Imports and records make a million objects and few cycles; looking for those takes a tenth of
    # a short run, also at exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines())
    log = logging.getLogger("defrag")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(commands.main(prog_name="defrag", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        log.error("interrupted; the same pack command will resume its work")
        sys.exit(130)
    except DefragError as error:
        log.error("error: %s", error)
    except OSError as error:
        named = error.filename and error.strerror
        log.error("error: %s", f"{error.filename}: {error.strerror}" if named else error)
    sys.exit(1)
