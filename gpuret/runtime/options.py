"""The fields of option dataclasses, read from text and checked by their annotations."""

from contextlib import suppress
from dataclasses import fields
from functools import cache
from typing import Any, get_type_hints

import msgspec
from msgspec import inspect

from gpuret.runtime.errors import UsageError

_SWITCHES = dict.fromkeys(("true", "on", "yes", "1"), True) | dict.fromkeys(("false", "off", "no", "0"), False)


class OptionText(str):
    """An option's value as it was typed on the command line. `with_text_read` gives it the option's type."""


@cache
def _types(cls: type) -> dict[str, Any]:
    return get_type_hints(cls, include_extras=True)


def with_text_read(cls: type, options: dict[str, Any]) -> dict[str, Any]:
    """Values for the fields of `cls`, with each OptionText in its field's type. Raises UsageError."""
    read = dict(options)
    for name, text in options.items():
        if isinstance(text, OptionText):
            try:
                read[name] = _read(str(text), inspect.type_info(_types(cls)[name]))
            except ValueError as error:
                raise UsageError(f"{name}={text!r} is not valid: {error}") from None
    return read


def _read(text: str, wanted: inspect.Type) -> Any:
    """Raises ValueError if the text is not of that type. Limits are left to `check_fields`."""
    word = text.strip()
    match wanted:
        case inspect.Metadata():
            return _read(text, wanted.type)
        case inspect.UnionType():
            if wanted.includes_none and word.lower() in ("none", "null"):
                return None
            members = [one for one in wanted.types if not isinstance(one, inspect.NoneType)]
            *first, last = sorted(members, key=lambda one: isinstance(one, inspect.StrType))  # a string takes any text
            for member in first:
                with suppress(ValueError):
                    return _read(text, member)
            return _read(text, last)
        case inspect.CollectionType() | inspect.TupleType():
            items = [item.strip() for item in word.strip("[]()").split(",") if item.strip()]
            types = wanted.item_types if isinstance(wanted, inspect.TupleType) else [wanted.item_type] * len(items)
            if len(items) != len(types):
                raise ValueError(f"give {len(types)} values, with commas between them")
            return list(map(_read, items, types))
        case inspect.LiteralType():
            return _one_of(word, {str(value): value for value in wanted.values})
        case inspect.BoolType():
            return _one_of(word.lower(), _SWITCHES)
        case inspect.IntType() | inspect.FloatType():
            kind, noun = (int, "whole number") if isinstance(wanted, inspect.IntType) else (float, "number")
            with suppress(ValueError):
                return kind(word)
            raise ValueError(f"{word!r} is not a {noun}")
    return text


def _one_of(word: str, values: dict[str, Any]) -> Any:
    if word not in values:
        raise ValueError(f"use one of {', '.join(values)}")
    return values[word]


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
