"""Everything that, with a picture, determines its features."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from gpuret.ingest.rules import Rules
from gpuret.methods import Method, make_method
from gpuret.runtime.errors import require


def given_values(arguments: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments as flat values, less those that are None."""
    return {name: value for name, value in arguments.items() if value is not None}


@dataclass(frozen=True)
class Settings:
    """A method with its options, and the picture rules."""

    method: Method
    rules: Rules

    def __post_init__(self) -> None:
        least = self.method.min_side
        for name in ("tile", "max_side"):
            side = getattr(self.rules, name)
            require(
                (side or least) >= least, f"{name}={side} is below the {least} pixels that {self.method.name} needs"
            )

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> "Settings":
        """From `method` (a name or an object), its options and any rules. What is left out takes its default."""
        options = dict(values)
        rules = {field.name: options.pop(field.name) for field in fields(Rules) if field.name in options}
        return cls(make_method(options.pop("method", "copula"), options), Rules(**rules))

    def values(self) -> dict[str, Any]:
        """What `from_values` takes, as a manifest stores it."""
        return {"method": self.method.name, **asdict(self.method), **asdict(self.rules)}

    @property
    def gray(self) -> bool:
        """Whether the method sees luminance only."""
        return self.rules.gray or self.method.gray

    def difference(self, other: "Settings", *, ignoring: tuple[str, ...] = ()) -> str | None:
        """The first setting that differs, in words. The pixel limit changes no feature and is not compared."""
        if type(self.method) is not type(other.method) and self.method.name == other.method.name:
            return f"the method {type(self.method).__name__}, not {type(other.method).__name__}"
        theirs = other.values() | {"gray": other.gray}
        for name, value in (self.values() | {"gray": self.gray}).items():
            if name not in (*ignoring, "max_pixels") and value != theirs[name]:
                return f"{name}={value!s:.60}, not {theirs[name]!s:.60}"
        return None
