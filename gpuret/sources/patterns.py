"""Choosing files by their names: --include and --exclude."""

import re
from collections.abc import Iterable
from fnmatch import translate

from gpuret.runtime.errors import require

Globs = str | Iterable[str] | None


class Patterns:
    """A file counts if it matches one of `include`, or there are none, and none of `exclude`. Case is ignored.

    A pattern without a slash is matched against the name of the file and of each folder between it and its source.
    One with a slash is matched against any whole parts of the file's key.
    """

    def __init__(self, include: Globs = None, exclude: Globs = None) -> None:
        self._include, self._exclude = _compiled(include), _compiled(exclude)

    def __bool__(self) -> bool:
        return bool(self._include or self._exclude)

    def admit(self, key: str, inner: str, is_picture: bool = True) -> bool:
        """Whether a key, whose part within its source is `inner`, counts. Only a picture must be included."""
        if _matches(self._exclude, key, inner):
            return False
        return not (self._include and is_picture) or _matches(self._include, key, inner)


def _compiled(globs: Globs) -> list[tuple[re.Pattern[str], bool]]:
    """Each pattern, and whether it has a slash."""
    found = []
    for glob in [globs] if isinstance(globs, str) else globs or ():
        require(isinstance(glob, str) and glob.strip("./"), f"{glob!r} is not a pattern such as '*_mask.png'")
        plain = glob.replace("\\", "/").removeprefix("./").removeprefix("**/").strip("/")
        # Each pattern is put between slashes, as is the name that it is matched against.
        forms = {translate(f"*/{one}/*") for one in (plain, plain.replace("/**/", "/"))}
        found += [
            (re.compile(form if "/" in plain else translate(plain), re.IGNORECASE), "/" in plain) for form in forms
        ]
    return found


def _matches(patterns: list[tuple[re.Pattern[str], bool]], key: str, inner: str) -> bool:
    return any(
        pattern.match(f"/{key}/") if has_slash else any(map(pattern.match, inner.split("/")))
        for pattern, has_slash in patterns
    )
