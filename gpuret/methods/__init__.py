"""The retrieval methods, by name."""

from dataclasses import fields, replace
from typing import Any

from gpuret.methods.base import Method
from gpuret.methods.copula import Copula, GaussianCopula
from gpuret.methods.correlogram import EWC, GWC, WC
from gpuret.methods.ggd import GGD, MGGD
from gpuret.methods.signature import Signature
from gpuret.methods.weibull import Weibull
from gpuret.runtime.errors import require

_CLASSES: list[type[Method]] = [Copula, GaussianCopula, Weibull, GGD, MGGD, GWC, WC, EWC, Signature]
METHODS = {method.name: method for method in _CLASSES}


def make_method(method: str | Method, options: dict[str, Any]) -> Method:
    """The method of that name, or a copy of that object, with some options set. Raises UsageError."""
    if isinstance(method, Method):
        kind = type(method)
    else:
        require(isinstance(method, str) and method in METHODS, f"method {method!r} is not one of {', '.join(METHODS)}")
        kind = METHODS[method]
    known = [field.name for field in fields(kind)]
    for option in options:
        require(option in known, f"{kind.name} has no option {option!r}; it has {', '.join(known)}")
    if isinstance(method, Method):
        return replace(method, **options) if options else method
    return kind(**options)


def check_registered(method: Method) -> None:
    """Raise UsageError unless a stored index, which holds only the method's name, would open with its class."""
    kind = type(method)
    advice = f"give {kind.__name__} a name of its own, and add it to gpuret.methods.METHODS under that name"
    require(
        METHODS.get(getattr(kind, "name", "")) is kind, f"an index can only be stored with a known method; {advice}"
    )
