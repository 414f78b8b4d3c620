"""Errors that reject a request, each with its HTTP status."""

from fraudstream_schemas.errors import FraudstreamError


class RequestError(FraudstreamError):
    status = 422

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status or self.status


class Unauthorized(RequestError):
    status = 401


class Forbidden(RequestError):
    status = 403


class NotFound(RequestError):
    status = 404


class Conflict(RequestError):
    status = 409


class TooLarge(RequestError):
    status = 413


class Unavailable(RequestError):
    status = 503
