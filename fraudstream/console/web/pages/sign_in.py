"""The pages for signing in and out, and for changing a password."""

import math
import secrets
import time
from ipaddress import IPv6Address, IPv6Network

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from fraudstream.console.auth.access import SESSION_COOKIE, Analyst, csrf_token, read_form, require_csrf, text_field
from fraudstream.console.auth.accounts import MIN_PASSWORD_LENGTH
from fraudstream.console.context import Console
from fraudstream.console.errors import RequestError, Unauthorized
from fraudstream.console.web.forms import Done, local_address, once
from fraudstream.console.web.rendering import redirect, render

router = APIRouter()

# The source of the sign-in form's CSRF token, since the browser has no session yet.
_FORM_COOKIE = "fraudstream_sign_in"
_MAX_FORM_BYTES = 4096


@router.get("/sign-in")
def sign_in_page(request: Request, ticket: str = "") -> Response:
    if not ticket:
        return sign_in_form(request)
    if session := request.app.state.console.accounts.redeem(ticket):
        return with_cookie(request, redirect("/"), SESSION_COOKIE, session)
    return sign_in_form(request, Unauthorized("This link has been used, or has expired."))


@router.post("/sign-in")
async def sign_in(request: Request, next: str = "/") -> Response:
    console: Console = request.app.state.console
    form = await read_form(request, _MAX_FORM_BYTES)
    require_csrf(form, request.cookies.get(_FORM_COOKIE, ""))
    name, password = text_field(form, "name").strip(), text_field(form, "password")
    if seconds := math.ceil(console.throttle.attempt(name, _client_address(request), time.monotonic())):
        response = sign_in_form(request, RequestError(f"Too many failed sign-ins. Try again in {seconds} s.", 429))
        response.headers["Retry-After"] = str(seconds)
        return response
    if not (session := await run_in_threadpool(console.accounts.sign_in, name, password)):
        return sign_in_form(request, Unauthorized("The name or the password is wrong."))
    console.throttle.succeeded(name, _client_address(request))
    return with_cookie(request, redirect(local_address(next)), SESSION_COOKIE, session)


@router.post("/sign-out")
def sign_out(ctx: Analyst) -> Response:
    ctx.console.accounts.sign_out(ctx.request.cookies.get(SESSION_COOKIE, ""))
    response = redirect("/sign-in")
    response.delete_cookie(SESSION_COOKIE)
    return response


@router.get("/account")
def account(ctx: Analyst) -> Response:
    return render(ctx.request, "account", min_length=MIN_PASSWORD_LENGTH)


@router.post("/account")
@once
def change_password(ctx: Analyst) -> Response:
    console, name, request = ctx.console, ctx.user.name, ctx.request
    if seconds := math.ceil(console.throttle.attempt(name, _client_address(request), time.monotonic())):
        raise RequestError(f"Too many wrong passwords. Try again in {seconds} s.")
    if not console.accounts.has_password(name, ctx.field("current")):
        raise RequestError("The current password is wrong.")
    console.throttle.succeeded(name, _client_address(request))
    session = console.accounts.set_password(name, ctx.field("new"))
    done = Done("/account", "Your password is changed, and your other sessions have ended.")
    return with_cookie(request, done, SESSION_COOKIE, session)


def sign_in_form(request: Request, error: RequestError | None = None) -> Response:
    cookie = request.cookies.get(_FORM_COOKIE) or secrets.token_urlsafe(32)
    console, next_page = request.app.state.console, local_address(request.query_params.get("next", "/"))
    values = {
        "csrf": csrf_token(cookie),
        "has_sso": bool(console.settings.sso.issuer),
        "next": console.tokens.masked(next_page),
    }
    page = render(request, "sign_in", error, **values)
    return with_cookie(request, page, _FORM_COOKIE, cookie)


def with_cookie(request: Request, response: Response, name: str, value: str) -> Response:
    secure = request.app.state.console.settings.console.secure_cookies or request.url.scheme == "https"
    response.set_cookie(name, value, httponly=True, samesite="lax", secure=secure)
    return response


def _client_address(request: Request) -> str:
    """Returns the client's address for throttling. An IPv6 client can use any of its /64, so that counts as one."""
    host = request.client.host if request.client else ""
    try:
        address = IPv6Address(host)
    except ValueError:
        return host
    return str(address.ipv4_mapped or IPv6Network((int(address), 64), strict=False))
