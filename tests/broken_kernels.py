"""Kernels that fail on purpose."""

import torch

from gpuret.kernels.verdicts import TRIALS


def spoiled(result):
    """A result with one number in seven off by a few percent, or by 1 if it is whole."""
    if isinstance(result, tuple):
        parts = map(spoiled, result)
        return type(result)(*parts) if hasattr(result, "_fields") else tuple(parts)
    wrong = result.clone(memory_format=torch.contiguous_format)
    some = wrong.view(-1)[::7]
    some += some.abs() * 0.03 + 0.03 if wrong.is_floating_point() else 1
    return wrong


def break_kernel(monkeypatch, name, how, when=lambda: True):
    """Make an operation's kernel one that "raises", "is wrong", or raises a given error. Returns its calls so far."""
    operation, calls = TRIALS[name].operation, []

    def broken(*arguments, **keywords):
        calls.append(name)
        if when() and how != "is wrong":
            raise RuntimeError("the assembler\nfell over") if how == "raises" else how
        result = type(operation).kernel(operation, *arguments, **keywords)
        return spoiled(result) if when() else result

    monkeypatch.setitem(vars(operation), "kernel", broken)
    return calls
