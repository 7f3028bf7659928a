"""Errors, in the shape of the protocol that the client speaks."""

import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope

from core import ArchfitError
from core.server.wire import Json

OVERFLOW = "context_length_exceeded"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(Exception):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, scope: Scope) -> Json:
        has_header = "anthropic-version" in Headers(scope=scope)
        is_anthropic = has_header or scope["path"].startswith("/v1/messages")
        body = self.for_anthropic() if is_anthropic else self.for_openai()
        return Json(body, self.status, _HEADERS.get(self.status))


def unsupported(what: str, param: str) -> ApiError:
    return ApiError(f"{what} is not supported", param=param, code="unsupported_value")


def explain(error: Exception) -> ApiError:
    """Bad input has become an ApiError by now, so an ArchfitError is a reply's failure."""
    match error:
        case ApiError():
            return error
        case RequestValidationError():
            return _invalid(error)
        case HTTPException():
            return ApiError(error.detail, error.status_code)
        case ArchfitError():
            logging.getLogger("archfit").error("a reply failed: %s", error)
            return ApiError(str(error), 500)
    logging.getLogger("archfit").error("a request failed", exc_info=error)
    return ApiError(f"the server failed with {type(error).__name__}; its log has more", 500)


def _invalid(error: RequestValidationError) -> ApiError:
    """Of a union's alternatives, the one that got furthest is likely the one that was meant."""
    first = error.errors()[0]["loc"][:2]
    problem = max((e for e in error.errors() if e["loc"][:2] == first), key=lambda e: len(e["loc"]))
    if problem["type"] == "json_invalid":
        return ApiError(f"the body is not valid JSON: {problem['ctx']['error']}")
    # pydantic names the alternative too, as in `list[str]`.
    steps = [str(step) for step in problem["loc"][1:] if "[" not in str(step) and step != "str"]
    param = ".".join(steps)[:200]
    return ApiError(f"{param or 'the body'}: {problem['msg']}", param=param or None)
