"""The errors that name a cause the user can mend."""


class GpuretError(Exception):
    """Base of all errors raised on purpose. The message names the cause and the remedy."""


class UsageError(GpuretError, ValueError):
    """An option or argument is wrong."""


class ImageError(GpuretError, ValueError):
    """A picture cannot be used."""


class StoreError(GpuretError):
    """A stored index or output is missing, damaged, busy, or not the one expected."""


def require(condition: object, message: str) -> None:
    """Raise UsageError with `message` unless `condition` holds."""
    if not condition:
        raise UsageError(message)
