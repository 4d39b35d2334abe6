"""Everything that, with a picture, determines its features."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

from gpuret.decode.rules import Rules
from gpuret.methods import Method, make_method, options_of, stored_method
from gpuret.methods.vectors import NO_PICTURES, Vectors
from gpuret.runtime.errors import UsageError, require


def given_values(arguments: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments as flat values, less those that are None."""
    return {name: value for name, value in arguments.items() if value is not None}


_RULES = [field.name for field in fields(Rules)]


@dataclass(frozen=True)
class Settings:
    """A method with its options, and the picture rules."""

    method: Method | Vectors
    rules: Rules

    @property
    def input(self) -> Literal["pictures", "vectors"]:
        """The kind of thing that is added to the index, and that it is searched with."""
        return "vectors" if isinstance(self.method, Vectors) else "pictures"

    @property
    def extractor(self) -> Method:
        """The method, if the input is pictures. Raises UsageError."""
        if isinstance(self.method, Vectors):
            raise UsageError(f"{NO_PICTURES}, to gpuret import")
        return self.method

    @property
    def vectors(self) -> Vectors:
        """The method, if the input is vectors."""
        assert isinstance(self.method, Vectors)
        return self.method

    def __post_init__(self) -> None:
        if self.input == "vectors":
            return
        for name in {field.name for field in fields(self.method)} & {"method", *_RULES}:
            require(False, f"{type(self.method).__name__}'s option {name!r} is one of gpuret's settings; rename it")
        least = self.extractor.min_side
        for name in ("tile", "max_side"):
            side = getattr(self.rules, name)
            require(
                (side or least) >= least, f"{name}={side} is below the {least} pixels that {self.method.name} needs"
            )

    @classmethod
    def from_values(cls, values: dict[str, Any], stored: bool = False) -> "Settings":
        """From `method` (a name or an object), its options and any rules. What is left out takes its default.

        If they are a `stored` index's, a method that is not installed becomes a MissingMethod.
        """
        options = dict(values)
        rules = {name: options.pop(name) for name in _RULES if name in options}
        make = stored_method if stored else make_method
        return cls(make(options.pop("method", "copula"), options), Rules(**rules))

    def values(self) -> dict[str, Any]:
        """What `from_values` takes, as a manifest stores it."""
        return {"method": self.method.name, **options_of(self.method), **asdict(self.rules)}

    def pinned(self) -> "Settings":
        """With the method as an index records it: see `Method.pinned`."""
        return replace(self, method=self.extractor.pinned())

    @property
    def has_boxes(self) -> bool:
        """Whether a row is a box in a picture: a tile, or one of the method's own."""
        return bool(self.rules.tile) or (self.input == "pictures" and self.extractor.gives_boxes)

    @property
    def gray(self) -> bool:
        """Whether the method sees luminance only."""
        return self.rules.gray or (self.input == "pictures" and self.extractor.gray)

    def difference(self, other: "Settings", *, ignoring: tuple[str, ...] = ()) -> str | None:
        """The first setting that differs, in words.

        The pixel limit changes no feature and is not compared, nor are options declared with `compare=False`.
        """
        ignoring = (*ignoring, "max_pixels", *(field.name for field in fields(self.method) if not field.compare))
        if type(self.method) is not type(other.method) and self.method.name == other.method.name:
            return f"the method {type(self.method).__name__}, not {type(other.method).__name__}"
        theirs = other.values() | {"gray": other.gray}
        for name, value in (self.values() | {"gray": self.gray}).items():
            if name not in ignoring and value != theirs.get(name):
                return f"{name}={value!s:.60}, not {theirs.get(name)!s:.60}"
        return None
