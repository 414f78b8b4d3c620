"""Errors that reject a request, each with its HTTP status."""

from collections.abc import Mapping

from fraudstream_schemas.errors import FraudstreamError


class RequestError(FraudstreamError):
    status = 422
    # The page that shows the refusal of a form, if that is not the form's own.
    address = ""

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


class Stale(Conflict):
    """What a form acts on has changed since its page was rendered."""


def require_unchanged(seen: Mapping[str, str], current: Mapping[str, str]) -> None:
    """Raises `Stale`, listing each value that a page showed and that differs now. The keys are labels for the user."""
    changes = [
        f"{label} was {before}, and is now {now}"
        for label, before in seen.items()
        if (now := current.get(label, "gone")) != before
    ]
    if changes:
        raise Stale("\n".join(["Nothing was done, because this changed after you opened the page:", *changes]))
