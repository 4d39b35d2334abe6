"""The command line. Nothing heavy is imported until the arguments have been parsed."""

import gc
import logging
import os
import sys
from collections.abc import Sequence
from traceback import clear_frames
from typing import NoReturn

from gpuret.cli.parser import make_parser
from gpuret.cli.printing import visible
from gpuret.runtime.errors import GpuretError, UsageError, is_out_of_memory, without_secrets

_NO_MEMORY = (
    "out of memory, or of threads; raise the limit, or lower --memory, --workers, -k or --max-side, "
    "and run the same command again"
)


class _Visible(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return visible(record.getMessage())


def _fail(message: object, status: int) -> int:
    print("gpuret:", visible(without_secrets(str(message))), file=sys.stderr)
    return status


def _explained(error: Exception) -> str | None:
    """The cause and the remedy, or None for an error that can only be a bug."""
    if is_out_of_memory(error):
        clear_frames(error.__traceback__)  # frees what the work held, so that there is room to say so
        return _NO_MEMORY
    if isinstance(error, GpuretError):
        return str(error)
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror or error}; mend that and run the same command again"
    return None


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    log, handler = logging.getLogger("gpuret"), logging.StreamHandler()
    level = log.level
    handler.setFormatter(_Visible())
    try:
        parsed = make_parser().parse_args(arguments)
        log.addHandler(handler)
        from gpuret.cli import commands
        from gpuret.runtime.ranks import launched_rank

        log.setLevel(logging.WARNING if launched_rank()[0] else logging.INFO)
        commands.dispatch(parsed)
        sys.stdout.flush()
    except UsageError as error:
        return _fail(error, 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if not (message := _explained(error)):
            raise
        return _fail(message, 1)
    except KeyboardInterrupt:
        return _fail("interrupted; index, pairwise and knn resume when run again", 130)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return 0


def main() -> NoReturn:
    """The program's entry point."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    for decoder in ("tifffile", "imagecodecs"):  # a damaged file is reported once, as a skip
        logging.getLogger(decoder).disabled = True
    # Importing torch makes a million long-lived objects, which the collector would scan again and again.
    gc.set_threshold(200_000)
    status = run()
    gc.freeze()
    sys.exit(status)
