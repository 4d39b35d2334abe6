"""CPU tensors that claim to be on a card, by a number on their storage, and keep to CUDA's rules on mixing devices."""

import threading
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode

from tests.card import lacking

# These take tensors on different devices. A result lies where their first does.
_MAY_MIX = {"copy_", "view_as", "expand_as", "reshape_as", "__set__", "backward"}
_MAY_MIX |= {"result_type", "is_same_size", "_has_compatible_shallow_copy_type"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_SEQUENCES = (list, tuple)
_local = threading.local()


@contextmanager
def in_mode(card):
    """Let this thread's tensors lie on `card`. It also decorates a function."""
    outer, _local.card = getattr(_local, "card", None), card
    try:
        if outer:
            yield
        else:
            with _Mode():
                yield
    finally:
        _local.card = outer


def _storage(x):
    while _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    return None if x.layout != torch.strided or x._is_zerotensor() else x.untyped_storage()


def card_of(x):
    """The number of the card that a tensor is on, or None for the host."""
    return getattr(_storage(x), "card", None)


def tensors_in(*values):
    """The tensors among arguments or results, and in their lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, _SEQUENCES):
            found += tensors_in(*value)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def _placed(result, number, given=()):
    """Put a result's tensors on a card, but for those that were `given` or are views of others there."""
    for x in tensors_in(result) if number is not None else ():
        storage = _storage(x)
        if storage is not None and not hasattr(storage, "card") and not x.is_meta and id(x) not in map(id, given):
            _local.card.allocate(storage, number)
    return result


def _target(device):
    """A device argument as the number of a card or None, and what to give torch in its place."""
    if isinstance(device, int) or str(device).startswith("cuda"):
        return _local.card.number_of(device), "cpu"
    return None, device


def _arrived(result, source, number):
    """The result of a conversion, copied if it still shares the memory of a source that is somewhere else."""
    if not result.is_meta:
        is_shared = _storage(result) is _storage(source) if isinstance(source, Tensor) else number is not None
        if is_shared and card_of(result) != number:
            result = result.clone()
    return _placed(result, number)


def _moved(name, function, arguments, keywords):
    x, *rest = arguments
    if name != "to":
        return _arrived(x, x, _local.card.number_of(*rest[:1]) if name == "cuda" else None)
    number = card_of(x)
    if rest and isinstance(rest[0], Tensor):
        number = card_of(rest[0])
    elif rest and isinstance(rest[0], str | int | torch.device):
        number, rest[0] = _target(rest[0])
    if keywords.get("device") is not None:
        number, keywords["device"] = _target(keywords["device"])
    return _arrived(function(x, *rest, **keywords), x, number)


def _made(name, function, arguments, keywords):
    number, keywords["device"] = _target(keywords["device"])
    if (generator := keywords.get("generator")) and (generator.device.type == "cuda") != (number is not None):
        raise RuntimeError(f"simulated: {name} with a generator on another device")
    result = function(*arguments, **keywords)
    return _arrived(result, arguments[0], number) if name in ("as_tensor", "asarray") else _placed(result, number)


def _check_indexing(name, x, index, *values):
    """Indices may be on the host or beside the tensor. Values that are put by them must be beside it."""
    indices = [one for one in tensors_in(index) if one.ndim]
    if any(card_of(one) not in (None, card_of(x)) for one in indices):
        raise RuntimeError("simulated: indices should be either on cpu or on the same device as the indexed tensor")
    if indices and any(one.ndim and card_of(one) != card_of(x) for one in tensors_in(*values[:1])):
        raise RuntimeError(f"simulated: {name} with values on another device")


def _check_one_device(name, arguments, given, number):
    """Only a host's scalar may join tensors on a card, and it may not be written."""
    writes_first = name.endswith("_") and not name.endswith("__") and isinstance(arguments[0], Tensor)
    for x in given:
        where = card_of(x)
        if where != number and (where is not None or x.ndim or (writes_first and x is arguments[0])):
            raise RuntimeError(f"simulated: {name} expected all tensors to be on the same device")


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords, name = dict(keywords or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return _attribute(function, arguments[0])
        if function is torch.device or name == "_parse_to":
            return function(*arguments, **keywords)
        if name in ("to", "cpu", "cuda"):
            return _moved(name, function, arguments, keywords)
        if keywords.get("device") is not None:
            return _made(name, function, arguments, keywords)
        given = tensors_in(*arguments, *keywords.values())
        places = set(map(card_of, given))
        if places <= {None}:
            return function(*arguments, **keywords)
        number = min(places - {None})
        if name in ("numpy", "__array__"):
            if not keywords.get("force"):
                raise TypeError(f"simulated: can't convert cuda:{number} device type tensor to numpy")
            return function(*arguments, **keywords).copy()
        if name == "__dlpack__":
            raise BufferError("simulated: a tensor on a card is handed to another library")
        if name in _INDEXING:
            _check_indexing(name, *arguments)
        if name in _INDEXING or name in _MAY_MIX:
            number = card_of(given[0])
        elif name != "grad" and len(places) > 1:
            _check_one_device(name, arguments, given, number)
        lacking.check(name, given, arguments, keywords)
        return _placed(function(*arguments, **keywords), number, given)


def _attribute(getter, x):
    name = getattr(getter.__self__, "__name__", "")
    if name in ("shape", "dtype", "ndim", "requires_grad") or (number := card_of(x)) is None:
        return getter(x)
    if name == "device":
        return torch.device("cuda", number)
    return name == "is_cuda" if name in ("is_cuda", "is_cpu") else _placed(getter(x), number)


_RealGenerator = torch.Generator


class _AnyGenerator(type(_RealGenerator)):
    def __instancecheck__(cls, x):
        return isinstance(x, _RealGenerator)


class Generator(_RealGenerator, metaclass=_AnyGenerator):
    """A CPU generator that claims the device it was asked for."""

    device = property(lambda self: self.claimed)

    def __new__(cls, device="cpu"):
        self = _RealGenerator.__new__(cls, "cpu")
        self.claimed = torch.device(device)
        return self

    def __init__(self, *_, **__):
        pass
