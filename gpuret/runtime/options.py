"""Checking the fields of option dataclasses against their annotations."""

from dataclasses import fields
from functools import cache
from typing import Any, get_type_hints

import msgspec

from gpuret.runtime.errors import UsageError


@cache
def _types(cls: type) -> dict[str, Any]:
    return get_type_hints(cls, include_extras=True)


def check_fields(options: Any) -> None:
    """Validate a frozen dataclass in place. Lists become tuples, as does a lone number where one is due."""
    for field in fields(options):
        given = getattr(options, field.name)
        value = given.tolist() if hasattr(given, "tolist") else list(given) if isinstance(given, range) else given
        wanted = _types(type(options))[field.name]  # type: ignore[arg-type]
        if isinstance(value, int | float) and "tuple[" in str(wanted):
            value = (value,)
        try:
            object.__setattr__(options, field.name, msgspec.convert(value, wanted))
        except msgspec.ValidationError as error:
            raise UsageError(f"{field.name}={given!r} is not valid: {error}") from None
