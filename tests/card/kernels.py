"""Triton on a simulated card.

Every launcher runs, and each launch is checked and counted. On a card that interprets, the kernel then runs in
Triton's interpreter. That is slow, so by default it does not run, and the operation's PyTorch twin gives the result.
"""

import threading
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from unittest import mock

import numpy as np
import torch

from gpuret.kernels import Twinned
from gpuret.kernels.copula import Scores
from tests.card.tensors import card_of, tensors_in

HAS_TRITON = bool(find_spec("triton"))
_KERNEL = Twinned.kernel
_ONE_AT_A_TIME = threading.Lock()  # the interpreter patches Triton's language for the whole process


@contextmanager
def simulated(card):
    """Replace Triton's launches by those of `card`."""

    def launch(kernel, *arguments, grid, warmup, **keywords):
        with torch._C.DisableTorchFunction():
            for x in tensors_in(*arguments, *keywords.values()):
                x.data_ptr()  # a tensor inside vmap has none
                if card_of(x) != card.number_of():
                    raise ValueError(f"simulated: {kernel.__name__} is given a tensor that is not on the current card")
            if not (0 <= grid[0] < 2**31 and all(size < 2**16 for size in grid[1:])):
                raise ValueError(f"simulated: {kernel.__name__} has the grid {grid}")
            card.launches.append(kernel.__name__)
            if card.interpret:
                interpret(kernel, grid, arguments, keywords)
            elif kernel.__name__ == "_mark":
                arguments[0].fill_(1)

    def stand_in(operation, *arguments, **keywords):
        if HAS_TRITON:
            launched = _KERNEL(operation, *arguments, **keywords)
            if card.interpret or tensors_in(launched)[0].is_meta or _skips_every_picture(arguments):
                return launched
        return operation.__wrapped__(*arguments, **keywords)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Twinned, "kernel", stand_in))
        if HAS_TRITON:
            stack.enter_context(mock.patch("triton.runtime.jit.JITFunction.run", launch))
        else:
            stack.enter_context(mock.patch("gpuret.kernels.verdicts.triton_fault", return_value=None))
        yield


def _skips_every_picture(arguments):
    """Then the copula's kernels write nothing, and their twins would only take time."""
    return any(isinstance(one, Scores) and not one.counts.any() for one in arguments)


@cache
def _interpreted(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def interpret(kernel, grid, arguments, keywords, first_program=0):
    """Run one launch. TRITON_INTERPRET would do this for a whole process, which could then compile nothing."""
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.jit import JITFunction

    def call(function, *arguments, **keywords):
        return _interpreted(function.fn).rewrite()(*arguments, **keywords)

    def select_program(builder, x, y, z):
        builder.grid_idx = first_program + x, y, z

    def patch_tensor(tensor, scope):
        patch_tensor_as_triton_does(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))  # Triton 3.6's fails on NumPy 2.4

    with _ONE_AT_A_TIME, ExitStack() as stack, np.errstate(all="ignore"):
        patch_tensor_as_triton_does = interpreter._patch_lang_tensor
        stack.enter_context(mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor))
        stack.enter_context(mock.patch.object(JITFunction, "__call__", call))
        stack.enter_context(mock.patch.object(interpreter.InterpreterBuilder, "create_dot", _tensor_core_product))
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)  # for the language's own library
        stack.enter_context(mock.patch.object(interpreter.InterpreterBuilder, "set_grid_idx", select_program))
        _interpreted(kernel.fn).run(*arguments, grid=(grid[0] - first_program, *grid[1:]), warmup=False, **keywords)


def as_tf32(x):
    """Float32 values cut to 11 significant bits."""
    return (x.view(np.int32) & ~0x1FFF).view(np.float32)


def _tensor_core_product(builder, a, b, total, precision, _):
    """`tl.dot`, with the inputs rounded as its precision says. The interpreter's own ignores that."""
    from triton.runtime.interpreter import TensorHandle

    terms = [(a.data, b.data)]
    if a.data.dtype == np.float32 and precision.name != "IEEE":
        big_a, big_b = as_tf32(a.data), as_tf32(b.data)
        terms = [(as_tf32(a.data - big_a), big_b), (big_a, as_tf32(b.data - big_b))] * (precision.name == "TF32x3")
        terms.append((big_a, big_b))
    product = sum(np.matmul(left, right, dtype=total.data.dtype) for left, right in terms)
    return TensorHandle(product + total.data, total.dtype.scalar)
