"""The errors that name a cause the user can mend."""

import errno
import re
from numbers import Integral

_NO_MEMORY = re.compile(
    "can't allocate memory|cannot allocate memory|not enough memory|out of memory|bad.alloc|alloc of size"
    "|could not allocate|failed to allocate|memory allocation|failed to map segment|cannot map zero-fill"
    "|can't start new thread|failed to launch worker thread|resource temporarily unavailable",
    re.IGNORECASE,
)
_URL_START = re.compile(r"(\b\w{2,8}:/{1,2})(?:[^\s/]*@)?")  # pathlib leaves one slash
_QUERY = re.compile(r"\?\S*[^\s;:,.')]")


def without_secrets(text: str) -> str:
    """A text whose URLs have no password and no query."""
    if not (url := _URL_START.search(text)):
        return text
    return text[: url.start()] + _QUERY.sub("", _URL_START.sub(r"\1", text[url.start() :]))


class GpuretError(Exception):
    """Base of all errors raised on purpose. The message names the cause and the remedy, and no URL's secrets."""

    def __init__(self, message: object = "") -> None:
        super().__init__(without_secrets(str(message)))


class UsageError(GpuretError, ValueError):
    """An option or argument is wrong."""


class ImageError(GpuretError, ValueError):
    """A picture cannot be used."""


class StoreError(GpuretError):
    """A stored index or output is missing, damaged, busy, or not the one expected."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an error, or one that it wraps, says that the host refused memory or a thread.

    torch, the threading module and the loader of libraries have no type for that, so their words must tell.
    """
    while error and not isinstance(error, GpuretError):
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            return True
        if getattr(error, "errno", None) is None and _NO_MEMORY.search(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


def require(condition: object, message: str) -> None:
    """Raise UsageError with `message` unless `condition` holds."""
    if not condition:
        raise UsageError(message)


def check_count(name: str, value: object, least: int = 1) -> None:
    """Raise UsageError unless the argument of that name is a whole number of at least `least`."""
    require(isinstance(value, Integral) and int(value) >= least, f"{name}={value} must be a whole number from {least}")
