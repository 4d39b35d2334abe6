"""URLs as text: what of them may be stored, and how they become names. Nothing here makes a request."""

import hashlib
import re
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9]+://")
# Parameters of a query that grant access or ask for a download, and do not say which file is meant.
_ACCESS = re.compile(
    r"x-(amz|goog)-.*|.*(signature|token|secret|password|credential|accessid|accesskeyid|api_?key)"
    r"|sig|expires|policy|key-pair-id|download|dl|response-content-.*",
    re.IGNORECASE,
)
_AZURE_ACCESS = re.compile(r"s(v|s|rt?|p|pr|t|e|i|ip|dd|es|k[a-z]+)")  # of a shared access signature, beside `sig`
_PLAIN_IN_A_PATH = "/~@:+,=&;!$'()*"


def is_url(path: str) -> bool:
    """Whether a path names something in a remote store."""
    return "://" in path and bool(_SCHEME.match(path))


def is_web(url: str) -> bool:
    """Whether a URL has a query and percent signs. In a bucket, every character is part of an object's name."""
    return url[:4].lower() == "http"


def split(url: str) -> tuple[str, str, str]:
    """The scheme and host without a password; the path as a name, without slashes at its ends; and the query."""
    scheme, _, rest = url.partition("://")
    query = ""
    if is_web(url):
        rest, _, query = rest.partition("#")[0].partition("?")
    host, _, path = rest.partition("/")
    path = unquote(path, errors="surrogateescape") if is_web(url) else path
    return f"{scheme.lower()}://{host.rpartition('@')[2]}", path.strip("/"), query


def join(folder: str, name: str) -> str:
    """The URL of a name below a folder."""
    name = quote(name, _PLAIN_IN_A_PATH, errors="surrogateescape") if is_web(folder) else name
    return f"{folder.rstrip('/')}/{name}" if name else folder.rstrip("/")


def public(url: str) -> str:
    """A URL without its password, its query, or a slash at its end. This is all of it that is stored or printed."""
    return join(*split(url)[:2])


def folder_of(url: str) -> str:
    """The `public` URL of the folder that holds a file."""
    host, path, _ = split(url)
    return join(host, path.rpartition("/")[0])


def file_name(url: str, whole_query: bool = False) -> str:
    """The last part of a URL's path. If its query may say which file is meant, a hash of that follows a tilde.

    Parameters that only grant access are left out of the hash, unless `whole_query`.
    """
    _, path, query = split(url)
    name, parameters = path.rpartition("/")[2], _parameters(query, whole_query)
    return f"{name}~{hashlib.sha256(ascii(sorted(parameters)).encode()).hexdigest()[:16]}" if parameters else name


def as_path(url: str) -> str:
    """A URL's host, folders and `file_name`, joined by slashes. The key of its file is the end of this."""
    host, path, _ = split(url)
    return "/".join(filter(None, [host.partition("://")[2], path.rpartition("/")[0], file_name(url)]))


def without_access(url: str) -> str:
    """A URL as it was written, less its password and the parameters that only grant access."""
    start, _, query = url.partition("?") if is_web(url) else (url, "", "")
    start, kept = re.sub(r"://[^/]*@", "://", start, count=1), "&".join(_parameters(query))
    return f"{start}?{kept}" if kept else start


def _parameters(query: str, with_access: bool = False) -> list[str]:
    keys = {one: one.partition("=")[0] for one in query.split("&") if one}
    is_azure = "sig" in keys.values()
    return [
        one
        for one, key in keys.items()
        if with_access or not (_ACCESS.fullmatch(key) or (is_azure and _AZURE_ACCESS.fullmatch(key)))
    ]
