"""Trying every kernel afresh on a device, and timing it beside its twin."""

import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, ClassVar

import torch

import gpuret
from gpuret.kernels import products
from gpuret.kernels.trial import Inputs, Trial, cannot_run, on_trial
from gpuret.kernels.verdicts import LEAST_CAPABILITY, TRIALS, USUAL, triton_fault, verdicts_on
from gpuret.report.page import Report
from gpuret.report.result import TableResult, counted
from gpuret.runtime import cards
from gpuret.runtime.device import DeviceLike, resolve_device
from gpuret.runtime.errors import GpuretError, UsageError
from gpuret.runtime.progress import progress, size_text

_SCALES = (1, 2, 4, 8, 16, 32)
_LONG_ENOUGH = 0.01  # seconds; the inputs stop growing once either path takes this long
_TIMED_RUNS = 3


@dataclass(frozen=True)
class Outcome:
    """How one variant of a kernel did."""

    kernel: str
    variant: str
    verdict: str
    """"passed", "failed", or "unused" for a kernel that is not meant for this device."""
    kernel_seconds: float | None = None
    twin_seconds: float | None = None
    """Both are for one call on the same inputs."""
    fault: str | None = None


@dataclass(eq=False, repr=False)
class Check(TableResult):
    """The machine, and how each kernel did on it."""

    columns: ClassVar[dict[str, type]] = {
        "kernel": str,
        "variant": str,
        "verdict": str,
        "kernel_seconds": float,
        "twin_seconds": float,
        "fault": str,
    }

    facts: dict[str, str]
    """The versions, the card and its driver."""
    outcomes: list[Outcome]
    problem: str | None = None
    """Why the check could not be begun or finished, if so."""

    @property
    def passed(self) -> bool:
        """Whether the device can be used, and no kernel failed."""
        return not self.problem and not any(one.fault for one in self.outcomes)

    def rows(self) -> Iterator[Sequence[Any]]:
        return ([getattr(one, name) for name in self.header] for one in self.outcomes)

    def brief(self) -> tuple[Sequence[str], Iterator[Sequence[Any]]]:
        def cells(one: Outcome) -> Sequence[Any]:
            figures: list[Decimal | None] = [None] * 3
            if one.kernel_seconds and one.twin_seconds:
                values = 1e3 * one.kernel_seconds, 1e3 * one.twin_seconds, one.twin_seconds / one.kernel_seconds
                figures = [Decimal(f"{value:.{digits}f}") for value, digits in zip(values, (3, 3, 1))]
            return one.kernel, one.variant, one.verdict, *figures, one.fault

        return ("kernel", "variant", "verdict", "ms", "twin's ms", "speed-up", "fault"), map(cells, self.outcomes)

    def summary(self) -> str:
        if self.problem:
            return self.problem
        if failed := dict.fromkeys(one.kernel for one in self.outcomes if one.fault):
            return f"{counted(len(failed), 'kernel')} failed, and jobs use PyTorch instead: {', '.join(failed)}."
        passed = {one.kernel for one in self.outcomes if one.verdict == "passed"}
        text = f"{counted(len(passed), 'kernel')} passed on {self.facts['device']}, and none failed."
        return text + " The Triton kernels run only on a CUDA card." * (self.facts["device"] == "cpu")

    def report(self) -> Report:
        facts = "; ".join(f"{name} {value}" for name, value in self.facts.items())
        return Report("Kernels", f"{self.summary()} {facts}.", [], table=self.brief_text())


def versions() -> dict[str, str]:
    """Those of gpuret, Python and the libraries that compute."""
    own = {"gpuret": gpuret.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return own | {name: cards.package_version(name) for name in ("triton", "numpy", "scipy")}


def check(device: DeviceLike = "auto") -> Check:
    """Compare each kernel with its PyTorch twin on built-in inputs, whatever is remembered, and time both.

    On a card these are the variants that the default methods need, and any others that jobs have tried there. Jobs
    then go by the new verdicts. A device that cannot be used is reported in the result, and raises nothing.
    """
    facts = versions() | {"system": platform.platform()}
    try:
        where = resolve_device(device)
    except UsageError:
        raise
    except GpuretError as error:
        return Check(facts | {"CUDA": str(torch.version.cuda), "driver": cards.driver_version()}, [], str(error))
    facts["device"] = str(where)
    if where.type == "cuda":
        return _check_card(where, facts)
    facts["processor"] = f"{torch.cpu.get_capabilities().get('cpu_name')}, {torch.backends.cpu.get_cpu_capability()}"
    return Check(facts, [_outcome(trial, where, trial.suits(0)) for trial in products.USUAL])


def _check_card(device: torch.device, facts: dict[str, str]) -> Check:
    verdicts, memory = verdicts_on(device), torch.cuda.get_device_properties(device).total_memory
    facts = facts | verdicts.file.conditions | {"memory": size_text(memory), "verdicts": str(verdicts.file.path)}
    found, has_triton, order = verdicts.file.read(), verdicts.capability >= LEAST_CAPABILITY, list(TRIALS)
    trials = sorted(dict.fromkeys([*USUAL, *found]), key=lambda trial: order.index(trial.name))
    result, stage = Check(facts, []), "the smallest kernel"
    try:
        if has_triton and (fault := triton_fault(device)):
            return Check(facts, [], f"Triton is not used, because {fault}; jobs use PyTorch instead.")
        with progress("checking", len(trials), "kernels") as bar:
            for trial in trials:
                stage, suits = trial.name, has_triton and trial.suits(verdicts.capability)
                result.outcomes.append(outcome := _outcome(trial, device, suits))
                if suits:
                    found[trial] = outcome.fault
                    verdicts.file.add((trial, outcome.fault))
                bar.update()
    except Exception as error:  # of the card or the machine, such as a lack of memory; the report so far still helps
        result.problem = f"The check stopped at {stage}, because {cannot_run(error)}."
    verdicts.reset(found.items())
    return result


def _outcome(trial: Trial, device: torch.device, suits: bool) -> Outcome:
    """Try a variant on ever larger inputs, until they take long enough to time."""
    named = partial(Outcome, trial.name, trial.variant)

    def at_scale(scale: int) -> Outcome:
        arguments = trial.arguments(Inputs.fresh(device, scale))
        if fault := trial.fault(arguments):
            return named("failed", fault=fault)
        kernel, twin = (_seconds(partial(path, *arguments), device) for path in trial.paths())
        return named("passed", kernel, twin)

    if not suits:
        return named("unused")
    outcome = on_trial(device, partial(at_scale, _SCALES[0]))
    with suppress(torch.OutOfMemoryError):
        for scale in _SCALES[1:]:
            if outcome.fault or max(outcome.kernel_seconds or 0, outcome.twin_seconds or 0) > _LONG_ENOUGH:
                break
            outcome = on_trial(device, partial(at_scale, scale))
    return outcome


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The fastest of a few runs. One that is very slow is not repeated."""
    times: list[float] = []
    while len(times) < _TIMED_RUNS and sum(times) < 10 * _LONG_ENOUGH:
        began = time.perf_counter()
        work()
        cards.wait_for(device)
        times.append(time.perf_counter() - began)
    return min(times)
