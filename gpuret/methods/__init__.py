"""The retrieval methods, by name."""

from dataclasses import asdict, fields, replace
from typing import Any

from gpuret.methods.base import Method
from gpuret.methods.copula import Copula, GaussianCopula
from gpuret.methods.correlogram import EWC, GWC, WC
from gpuret.methods.dinov2 import DINOv2
from gpuret.methods.ggd import GGD, MGGD
from gpuret.methods.hybrid import Hybrid
from gpuret.methods.plugins import MissingMethod, load_plugin, plugin_names
from gpuret.methods.signature import Signature
from gpuret.methods.vectors import Vectors
from gpuret.methods.weibull import Weibull
from gpuret.runtime.errors import UsageError, require
from gpuret.runtime.options import with_text_read

_CLASSES: list[type[Method]] = [Copula, GaussianCopula, Weibull, GGD, MGGD, GWC, WC, EWC, Signature, DINOv2, Hybrid]
METHODS = {method.name: method for method in _CLASSES}
"""The methods that describe pictures. A program may add its own; those of other packages are found when named."""
WITHOUT_WEIGHTS = tuple(method.name for method in _CLASSES if method not in (DINOv2, Hybrid))
"""The built-in methods that need no pretrained network."""


def method_names() -> list[str]:
    """The names of all methods that describe pictures, those of other packages included."""
    return list(dict.fromkeys([*METHODS, *plugin_names()]))


def is_built_in(name: str) -> bool:
    """Whether every installation has the method of that name."""
    return name == Vectors.name or any(kind.name == name for kind in _CLASSES)


def _class_named(name: str) -> type[Method] | None:
    try:
        return METHODS.get(name) or load_plugin(name)
    except LookupError:
        return None


def make_method(method: str | Method, options: dict[str, Any]) -> Method:
    """The method of that name, or a copy of that object, with some options set. Raises UsageError."""
    is_vectors = getattr(method, "name", method) == Vectors.name
    require(not is_vectors, "imported vectors describe no pictures; index them with gpuret import or from_vectors")
    kind = type(method) if isinstance(method, Method) else _class_named(method) if isinstance(method, str) else None
    if kind is None:
        raise UsageError(f"method {method!r} is not one of {', '.join(method_names())}")
    _check_options(kind, options)
    options = with_text_read(kind, options)
    if isinstance(method, Method):
        return replace(method, **options) if options else method
    return kind(**options)


def _check_options(kind: type[Method | Vectors], options: dict[str, Any]) -> None:
    known = [field.name for field in fields(kind)]
    for option in options:
        require(option in known, f"{kind.name} has no option {option!r}; it has {', '.join(known) or 'none'}")


def stored_method(name: str, options: dict[str, Any]) -> Method | Vectors:
    """The method that a stored index names, or a MissingMethod if it is another package's and cannot be had."""
    if name == Vectors.name:
        _check_options(Vectors, options)
        return Vectors(**options)
    try:
        if kind := _class_named(name):
            return make_method(name, kind.earlier_options | options)
        reason = f"the method {name!r} is not installed; install the package that provides it, or upgrade gpuret"
    except UsageError as error:
        if is_built_in(name):
            raise
        reason = str(error)
    return MissingMethod(name, options, reason)


def options_of(method: Method | Vectors) -> dict[str, Any]:
    """A method's options, as an index stores them."""
    return method.stored_options if isinstance(method, MissingMethod) else asdict(method)


def check_registered(method: Method | Vectors) -> None:
    """Raise GpuretError unless a stored index, which holds only the method's name, would open with its class."""
    if isinstance(method, MissingMethod):
        method.refuse()
    kind = type(method)
    advice = f"give {kind.__name__} a name of its own, and add it to gpuret.methods.METHODS under that name"
    is_known = kind is Vectors or _class_named(getattr(kind, "name", "")) is kind
    require(is_known, f"an index can only be stored with a known method; {advice}")
