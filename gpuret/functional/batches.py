"""Leading axes: working through them in blocks, and pairing two sets of them without copying either."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gpuret.runtime.memory import working_elements

Operation = Callable[..., Sequence[Tensor]]


def in_blocks(operation: Operation, tensors: Sequence[Tensor], axes: int, elements: int) -> Sequence[Tensor]:
    """`operation(*tensors)`, run on blocks of their first `axes` axes, so that its temporaries stay small.

    Those axes broadcast, and the results start with them too. An index into them takes `elements` in a temporary.
    """
    sizes = torch.broadcast_shapes(*(x.shape[:axes] for x in tensors))
    at_once = max(1, working_elements(tensors[0].device) // max(1, elements))
    if sizes.numel() <= at_once:
        return operation(*tensors)
    axis = next(axis for axis, size in enumerate(sizes) if size > 1)
    step = max(1, at_once // sizes[axis + 1 :].numel())
    count = math.ceil(sizes[axis] / step)
    blocks = zip(*(x.split(step, axis) if x.shape[axis] > 1 else [x] * count for x in tensors))
    return [torch.cat(parts, axis) for parts in zip(*(in_blocks(operation, one, axes, elements) for one in blocks))]


def over_leading_axes(operation: Operation, x: Tensor, item_axes: int, elements: int) -> list[Tensor]:
    """Apply an operation on batches (B, *item) to x (..., *item), whose item has `item_axes` axes.

    An item takes `elements` in a temporary. An empty x is given one item of ones, to learn the results' shapes.
    """
    leading, item = x.shape[:-item_axes], x.shape[-item_axes:]
    batch = x.reshape(leading.numel(), *item)
    if len(batch):
        results = in_blocks(operation, [batch], 1, elements)
    else:
        results = [result[:0] for result in operation(torch.cat([batch, x.new_ones((1, *item))]))]
    return [result.reshape((*leading, *result.shape[1:])) for result in results]


def aligned(x: Tensor, axes: int) -> Tensor:
    """x with axes of size 1 put in front, until it has `axes`."""
    return x[(None,) * (axes - x.ndim)]


class Pairing:
    """Two leading shapes that broadcast, sorted into the axes that both have, and those of only one.

    The first becomes (S, A) and the second (S, B). Their broadcast is then S separate tables of A x B pairs.
    """

    def __init__(self, first: Sequence[int], second: Sequence[int]) -> None:
        self.shape = torch.broadcast_shapes(first, second)
        self._sides = [(1,) * (len(self.shape) - len(side)) + tuple(side) for side in (first, second)]
        groups = [0 if a == b else 1 if b == 1 else 2 for a, b in zip(*self._sides)]
        self._order = sorted(range(len(groups)), key=groups.__getitem__)
        self.sizes = [math.prod(n for n, own in zip(self.shape, groups) if own == group) for group in range(3)]
        """S, A and B."""

    def arrange(self, x: Tensor, side: int, item_axes: int) -> Tensor:
        """(..., *item) of the first side, 0, or of the second, 1 -> (S, A or B, *item)."""
        x = aligned(x, len(self.shape) + item_axes)
        item = x.shape[len(self.shape) :]
        return x.permute([*self._order, *range(len(self.shape), x.ndim)]).reshape(
            self.sizes[0], self.sizes[1 + side], *item
        )

    def restore(self, result: Tensor) -> Tensor:
        """(S, A, B, *item) -> (*shape, *item)."""
        spread = result.reshape((*(self.shape[axis] for axis in self._order), *result.shape[3:]))
        return spread.movedim(tuple(range(len(self._order))), tuple(self._order)).contiguous()
