"""What a failed request means. The libraries' own messages are never shown, since they quote the whole URL."""

import errno
from http import HTTPStatus
from typing import Literal, NamedTuple

from gpuret.runtime.errors import GpuretError, without_secrets

# aiohttp's and botocore's names, since either may not be installed.
_NO_CONNECTION = {"ClientConnectorError", "ConnectionTimeoutError", "EndpointConnectionError", "ConnectTimeoutError"}
_TIMEOUTS = {"TimeoutError", "ReadTimeoutError"}
_CUT_SHORT = {"ClientPayloadError", "ServerDisconnectedError", "ResponseStreamingError", "IncompleteReadError"}
_HOPELESS = {"InvalidURL", "TooManyRedirects", "ParamValidationError", "UnicodeError"}


class Failure(NamedTuple):
    """Why a request failed."""

    reason: str
    kind: Literal["missing", "refused", "passing", "no connection"]
    """Only the last two are worth another try."""

    def as_error(self) -> OSError:
        """The error of a file that cannot be read, as a local one gives it."""
        return OSError(errno.ENOENT if self.kind == "missing" else errno.EIO, self.reason)


def failure_of(error: BaseException) -> Failure:
    """Go by the error and its causes. Raises GpuretError if no request can succeed."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    if "NoCredentialsError" in kinds:
        raise GpuretError(
            "there are no credentials for s3://; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or for a public bucket FSSPEC_S3_ANON=true"
        ) from None
    if kinds & _NO_CONNECTION:
        is_tls = kinds & {"SSLError", "CertificateError"}
        return Failure("its certificate is not trusted" if is_tls else "no connection", "no connection")
    status = next(filter(None, map(_status, causes)), 404 if isinstance(error, FileNotFoundError) else 0)
    if kinds & _HOPELESS:
        return Failure("not a valid URL, or one that redirects without end", "refused")
    if status >= 400:
        phrase = next((known.phrase for known in HTTPStatus if known == status), "")
        is_passing = status >= 500 or status in (408, 429)
        kind: Literal["missing", "refused"] = "missing" if status in (404, 410) else "refused"
        return Failure(f"the server answered {status} {phrase}".strip(), "passing" if is_passing else kind)
    if kinds & _TIMEOUTS:
        return Failure("the request timed out", "passing")
    if kinds & _CUT_SHORT:
        return Failure("the reply was cut short", "passing")
    words = without_secrets(getattr(error, "strerror", None) or str(error)).partition("\n")[0]
    return Failure(f"the request failed: {words[:200] or type(error).__name__}", "passing")


def _status(error: BaseException) -> int:
    """The HTTP status in an error of aiohttp, gcsfs or botocore, or 0."""
    response = getattr(error, "response", None)
    found = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
    if type(error).__name__ in ("ClientResponseError", "HttpError"):
        found = getattr(error, "status", None) or getattr(error, "code", None)
    return found if isinstance(found, int) else 0
