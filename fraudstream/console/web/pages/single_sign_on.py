"""The routes that send a browser to the identity provider, and take it back."""

import secrets
from urllib.parse import quote, unquote

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from fraudstream.console.auth.access import SESSION_COOKIE
from fraudstream.console.auth.single_sign_on import SingleSignOn
from fraudstream.console.errors import NotFound, RequestError
from fraudstream.console.web.addresses import local_address
from fraudstream.console.web.pages.sign_in import sign_in_form, with_cookie

router = APIRouter()

# Holds the secret of a sign-in that is under way, and the page to return to.
_COOKIE = "fraudstream_sso"
_CALLBACK = "/sign-in/callback"


@router.get("/sign-in/sso")
def begin(request: Request, next: str = "/") -> Response:
    secret = secrets.token_urlsafe(32)
    try:
        url = _single_sign_on(request).provider.sign_in_url(secret, _callback_url(request))
    except RequestError as error:
        return sign_in_form(request, error)
    return with_cookie(request, RedirectResponse(url, 303), _COOKIE, f"{secret}.{quote(local_address(next), safe='')}")


@router.get(_CALLBACK)
def finish(request: Request) -> Response:
    secret, _, page = request.cookies.get(_COOKIE, "").partition(".")
    try:
        sso = _single_sign_on(request)
        session = sso.sign_in(sso.provider.identify(secret, _callback_url(request), request.query_params))
    except RequestError as error:
        return sign_in_form(request, error)
    response = RedirectResponse(local_address(unquote(page)), 303)
    response.delete_cookie(_COOKIE)
    return with_cookie(request, response, SESSION_COOKIE, session)


def _single_sign_on(request: Request) -> SingleSignOn:
    if not (sso := request.app.state.console.sso):
        raise NotFound("This console has no single sign-on")
    return sso


def _callback_url(request: Request) -> str:
    return (request.app.state.console.settings.console.url or str(request.base_url)).rstrip("/") + _CALLBACK
