"""Progress bars and messages, both on standard error."""

import logging

from tqdm import tqdm

log = logging.getLogger("gpuret")


def progress(what: str, total: int | None, unit: str, quiet: bool = False) -> tqdm:
    """A bar that appears on a terminal once the work has taken a second."""
    return tqdm(desc=what, total=total, unit=f" {unit}", unit_scale=True, delay=1, disable=quiet or None, leave=False)


def size_text(size: float) -> str:
    """Bytes as text, such as 1.50GB."""
    return str(tqdm.format_sizeof(size, "B"))
