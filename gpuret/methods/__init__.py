"""The retrieval methods, by name."""

from dataclasses import fields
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


def make_method(name: str, options: dict[str, Any]) -> Method:
    require(isinstance(name, str) and name in METHODS, f"method {name!r} is not one of {', '.join(METHODS)}")
    known = [field.name for field in fields(METHODS[name])]
    for option in options:
        require(option in known, f"{name} has no option {option!r}; it has {', '.join(known)}")
    return METHODS[name](**options)
