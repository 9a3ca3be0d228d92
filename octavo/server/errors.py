"""Errors in the shape of OpenAI's API."""

from http import HTTPStatus
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from octavo.errors import InputError

ERROR_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
}


class APIError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = HTTPStatus(status)
        self.param = param

    def to_json(self) -> dict[str, Any]:
        is_server_error = self.status >= HTTPStatus.INTERNAL_SERVER_ERROR
        error_type = "server_error" if is_server_error else ERROR_TYPES.get(self.status, "invalid_request_error")
        # A message may quote a request, whose JSON can hold a lone surrogate.
        message = str(self).encode(errors="backslashreplace").decode()
        param = self.param and self.param.encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": error_type, "param": param, "code": self.status.name.lower()}}

    def to_response(self) -> JSONResponse:
        headers = {"Retry-After": "1"} if self.status == HTTPStatus.TOO_MANY_REQUESTS else None
        return JSONResponse(self.to_json(), self.status, headers)


def convert_error(error: Exception) -> APIError:
    """Return the status and the message that the client gets for `error`."""
    match error:
        case APIError():
            return error
        case ValidationError():
            details = error.errors(include_input=False)[0]
            param = ".".join(map(str, details["loc"])) or None
            reason = "this parameter is not supported" if details["type"] == "extra_forbidden" else details["msg"]
            return APIError(HTTPStatus.BAD_REQUEST, f"{param or 'body'}: {reason}", param)
        case InputError() | ClientDisconnect():
            return APIError(HTTPStatus.BAD_REQUEST, str(error))
        case HTTPException():
            return APIError(error.status_code, error.detail)
    return APIError(HTTPStatus.INTERNAL_SERVER_ERROR, "internal error; see the server's log")
