"""Everything that, with a picture, determines its features."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from gpuret.ingest.rules import Rules
from gpuret.methods import Method, make_method
from gpuret.runtime.errors import require


def given_values(arguments: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments as flat values: None is dropped, and a method object gives its name and options."""
    values = {name: value for name, value in arguments.items() if value is not None}
    if isinstance(method := values.get("method"), Method):
        values = asdict(method) | values | {"method": method.name}
    return values


@dataclass(frozen=True)
class Settings:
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
        """From `method`, its options and any rules, all by name. What is left out takes its default."""
        options = dict(values)
        rules = {field.name: options.pop(field.name) for field in fields(Rules) if field.name in options}
        return cls(make_method(options.pop("method", "copula"), options), Rules(**rules))

    def values(self) -> dict[str, Any]:
        return {"method": self.method.name, **asdict(self.method), **asdict(self.rules)}

    @property
    def gray(self) -> bool:
        return self.rules.gray or self.method.gray

    def difference(self, other: "Settings", *, ignoring: tuple[str, ...] = ()) -> str | None:
        """The first setting that differs, in words. The pixel limit changes no feature and is not compared."""
        theirs = other.values() | {"gray": other.gray}
        for name, value in (self.values() | {"gray": self.gray}).items():
            if name not in (*ignoring, "max_pixels") and value != theirs[name]:
                return f"{name}={value!s:.60}, not {theirs[name]!s:.60}"
        return None
