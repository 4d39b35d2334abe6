"""What happens when a slower path has to take a kernel's place."""

import os

from gpuret.runtime.progress import log

STRICT = "GPURET_STRICT_KERNELS"
"""The environment variable that, set to 1, turns every fall-back into an error. The tests and benchmarks set it."""


class KernelFailure(RuntimeError):
    """A kernel cannot be used, and `STRICT` forbids its twin."""


class Fallbacks:
    """Says once that each kernel is not used."""

    def __init__(self) -> None:
        self._said: dict[str, str] = {}

    def note(self, what: str, fault: str) -> None:
        """Call this each time that the twin of `what` is about to run in its place."""
        if os.environ.get(STRICT) == "1":
            raise KernelFailure(f"{what} is not used, because {fault}")
        message = f"{what} is not used, because {fault}; PyTorch does that work more slowly (see gpuret check)"
        if self._said.setdefault(what, message) is message:  # one step, so that two threads cannot both say it
            log.warning("%s", message)
