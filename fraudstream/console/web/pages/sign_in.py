"""The pages for signing in and out, and for changing a password."""

import math
import re
import secrets
import time
from ipaddress import IPv6Address, IPv6Network

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from fraudstream.console.auth.access import SESSION_COOKIE, Analyst, csrf_token, read_form, require_csrf, text_field
from fraudstream.console.auth.accounts import MIN_PASSWORD_LENGTH
from fraudstream.console.context import Console
from fraudstream.console.errors import RequestError, Unauthorized
from fraudstream.console.web.rendering import redirect, render

router = APIRouter()

# The source of the sign-in form's CSRF token, since the browser has no session yet.
_FORM_COOKIE = "fraudstream_sign_in"
_MAX_FORM_BYTES = 4096


@router.get("/sign-in")
def sign_in_page(request: Request, ticket: str = "") -> Response:
    if not ticket:
        return _sign_in_form(request)
    if session := request.app.state.console.accounts.redeem(ticket):
        return _with_cookie(request, redirect("/"), SESSION_COOKIE, session)
    return _sign_in_form(request, Unauthorized("This link has been used, or has expired."))


@router.post("/sign-in")
async def sign_in(request: Request, next: str = "/") -> Response:
    console: Console = request.app.state.console
    form = await read_form(request, _MAX_FORM_BYTES)
    require_csrf(form, request.cookies.get(_FORM_COOKIE, ""))
    name, password = text_field(form, "name").strip(), text_field(form, "password")
    if seconds := math.ceil(console.throttle.attempt(name, _client_address(request), time.monotonic())):
        response = _sign_in_form(request, RequestError(f"Too many failed sign-ins. Try again in {seconds} s.", 429))
        response.headers["Retry-After"] = str(seconds)
        return response
    if not (session := await run_in_threadpool(console.accounts.sign_in, name, password)):
        return _sign_in_form(request, Unauthorized("The name or the password is wrong."))
    console.throttle.succeeded(name, _client_address(request))
    on_this_site = re.fullmatch(r"(/[\w-]+)+", next, re.ASCII)
    return _with_cookie(request, redirect(next if on_this_site else "/"), SESSION_COOKIE, session)


@router.post("/sign-out")
def sign_out(ctx: Analyst) -> Response:
    ctx.console.accounts.sign_out(ctx.request.cookies.get(SESSION_COOKIE, ""))
    response = redirect("/sign-in")
    response.delete_cookie(SESSION_COOKIE)
    return response


@router.get("/account")
def account(ctx: Analyst, changed: bool = False) -> Response:
    return render(ctx.request, "account", changed=changed, min_length=MIN_PASSWORD_LENGTH)


@router.post("/account")
def change_password(ctx: Analyst) -> Response:
    console, name, request = ctx.console, ctx.user.name, ctx.request
    try:
        if seconds := math.ceil(console.throttle.attempt(name, _client_address(request), time.monotonic())):
            raise RequestError(f"Too many wrong passwords. Try again in {seconds} s.")
        if not console.accounts.has_password(name, ctx.field("current")):
            raise RequestError("The current password is wrong.")
        console.throttle.succeeded(name, _client_address(request))
        session = console.accounts.set_password(name, ctx.field("new"))
    except RequestError as error:
        return render(request, "account", error, changed=False, min_length=MIN_PASSWORD_LENGTH)
    return _with_cookie(request, redirect("/account?changed=true"), SESSION_COOKIE, session)


def _sign_in_form(request: Request, error: RequestError | None = None) -> Response:
    cookie = request.cookies.get(_FORM_COOKIE) or secrets.token_urlsafe(32)
    page = render(request, "sign_in", error, csrf=csrf_token(cookie))
    return _with_cookie(request, page, _FORM_COOKIE, cookie)


def _with_cookie(request: Request, response: Response, name: str, value: str) -> Response:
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
