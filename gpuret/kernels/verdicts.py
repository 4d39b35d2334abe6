"""Which kernels may run on a card. Each variant goes on trial before its first use, and its verdict is remembered."""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, reduce
from operator import or_
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash

import gpuret
from gpuret.kernels import extraction_trials, search_trials
from gpuret.kernels.fallback import Fallbacks
from gpuret.kernels.trial import Inputs, Trial, cannot_run, on_trial
from gpuret.runtime import cards
from gpuret.runtime.memory import working_limit

Verdict = tuple[Trial, str | None]
"""A variant, and its fault if it has one."""

USUAL: list[Trial] = [*extraction_trials.USUAL, *search_trials.USUAL]
TRIALS = {trial.name: type(trial) for trial in USUAL}
"""By the name of their operation."""

LEAST_CAPABILITY = 70  # torch does not use Triton on older cards either
_TRIAL_BYTES = 256 << 20
_COMPILER_SETTINGS = ("TRITON_INTERPRET", "TRITON_PTXAS_PATH")
_DECODER = msgspec.json.Decoder(tuple[reduce(or_, TRIALS.values()), str | None])  # type: ignore[misc]


def conditions(device: torch.device) -> dict[str, str]:
    """What a card's verdicts depend on. If any of it changes, the kernels go on trial again."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return {
        "card": torch.cuda.get_device_name(device),
        "compute capability": str(cards.capability(device) / 10),
        "driver": cards.driver_version(),
        "CUDA": str(torch.version.cuda),
        "gpuret": gpuret.__version__,
        "torch": str(torch.__version__),
        "triton": cards.package_version("triton"),
        "kernels' digest": xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sources)),
    } | {name: os.environ[name] for name in _COMPILER_SETTINGS if name in os.environ}


class VerdictFile:
    """The verdicts under one set of `conditions`, as lines of JSON. Any process may add one, and the last counts."""

    def __init__(self, device: torch.device) -> None:
        self.conditions = conditions(device)
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = os.environ.get("GPURET_CACHE") or (os.path.isabs(home) and os.path.join(home, "gpuret"))
        this_card = repr(torch.cuda.get_device_properties(device))  # with its UUID, since one card may be faulty
        name = f"kernels-{xxhash.xxh3_64_hexdigest(msgspec.json.encode([self.conditions, this_card]))}.jsonl"
        self.path = Path(folder, name) if folder else None
        """None for a user without a home folder."""

    def read(self) -> dict[Trial, str | None]:
        """Each variant's fault, or None if it passed. What cannot be read is left out, and so is tried again."""
        verdicts = {}
        with suppress(OSError):
            for line in self.path.read_bytes().splitlines() if self.path else []:
                with suppress(ValueError):
                    trial, fault = _DECODER.decode(line)
                    verdicts[trial] = fault
        return verdicts

    def add(self, verdict: Verdict) -> None:
        """Store a verdict, if the file can be written."""
        with suppress(OSError):
            if self.path:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with self.path.open("ab") as file:
                    file.write(b"\n" + msgspec.json.encode(verdict))  # a line that was cut short spoils no other


def triton_fault(device: torch.device) -> str | None:
    """Why Triton cannot build and launch even the smallest kernel on a card, or None if it can."""

    def probe() -> str | None:
        try:
            from gpuret.kernels.fused import launch

            launch.probe(device)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:  # a missing package, compiler, header or cache folder: each has its own type
            return cannot_run(error)
        return None

    return on_trial(device, probe)


class Verdicts:
    """One card's verdicts in this process. A kernel that fails in one variant is not used in any."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.capability, self.file = device, cards.capability(device), VerdictFile(device)
        self._lock, self._fallbacks = threading.RLock(), Fallbacks()
        self.reset(self.file.read().items())

    def reset(self, verdicts: Iterable[Verdict]) -> None:
        """Go by these verdicts alone."""
        with self._lock:
            found = list(verdicts)
            self._passed = {trial for trial, fault in found if not fault}
            self._faults = {trial.name: fault for trial, fault in found if fault}
            # A kernel that passed shows that Triton can run. That it cannot is never stored, as a user can mend it.
            self._is_probed = bool(self._passed)
            self._triton_fault: str | None = None

    def triton_runs(self) -> bool:
        """Whether kernels can be built and launched on the card. If they should and cannot, that is said once."""
        if self.capability < LEAST_CAPABILITY:
            return False
        if not self._is_probed:
            with self._lock:
                if not self._is_probed:
                    self._triton_fault, self._is_probed = triton_fault(self._device), True
        if self._triton_fault:
            self._fallbacks.note(f"Triton on {self._device}", self._triton_fault)
        return not self._triton_fault

    def allow(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """Whether the kernel of an operation may take this call. If its variant is new, it goes on trial first."""
        trial = TRIALS[name].of(*arguments, **keywords)
        if not (trial.suits(self.capability) and self.triton_runs()):
            return False
        if trial not in self._passed and name not in self._faults:
            with self._lock:
                if trial not in self._passed and name not in self._faults:
                    self._judge(trial)
        return self._is_sound(name)

    def reject(self, name: str, error: Exception) -> None:
        """Stop using a kernel that raised `error`. The cause may pass, so later processes try it again."""
        with self._lock:
            self._faults[name], self._triton_fault = cannot_run(error), triton_fault(self._device)
        self._is_sound(name)

    def _judge(self, trial: Trial) -> None:
        def run() -> str | None:
            with working_limit(_TRIAL_BYTES):
                return trial.fault(trial.arguments(Inputs.fresh(self._device)))

        try:
            fault = on_trial(self._device, run)
        except OSError as error:
            self.reject(trial.name, error)
            return
        try:
            if fault:
                self._faults[trial.name] = fault
                self._triton_fault = triton_fault(self._device)
            else:
                self._passed.add(trial)
        finally:  # a kernel that wrecks the card's context ends this job, and must not end the next
            if not self._triton_fault:
                self.file.add((trial, fault))

    def _is_sound(self, name: str) -> bool:
        if name in self._faults and self.triton_runs():
            self._fallbacks.note(f"the kernel {name} on {self._device}", self._faults[name])
        return name not in self._faults


_OPENING = threading.Lock()
_opened = cache(Verdicts)


def verdicts_on(device: torch.device) -> Verdicts:
    """The verdicts of a card, which are read once in a process."""
    with _OPENING:
        return _opened(device)
