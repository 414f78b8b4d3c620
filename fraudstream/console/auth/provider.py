"""The OpenID Connect provider: the authorization code flow with PKCE, and the role that a user's groups give."""

import hmac
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import BaseApp, FrameworkIntegration, OAuth2Mixin, OpenIDMixin
from authlib.integrations.httpx_client import OAuth2Client

from fraudstream.console.auth.roles import Role
from fraudstream.console.errors import Unauthorized, Unavailable
from fraudstream.settings import SingleSignOnPolicy

TIMEOUT_SECONDS = 5
_NAME_CLAIMS = ("preferred_username", "email", "sub")

Claims = Mapping[str, Any]


@dataclass(frozen=True)
class Identity:
    """What the provider says of a user now. `role` is None if they are in none of the console's groups."""

    subject: str
    name: str
    role: Role | None
    # What is needed to ask again without the user.
    tokens: dict[str, Any]


class _Client(OAuth2Mixin[httpx2.Response], OpenIDMixin, BaseApp[httpx2.Response]):
    client_cls = OAuth2Client


class Provider:
    """A sign-in's state, nonce and PKCE verifier all derive from a secret in the browser's cookie.

    So any console can finish what another began, and no other browser can.
    """

    def __init__(self, policy: SingleSignOnPolicy) -> None:
        assert policy.issuer
        # It would log every request.
        logging.getLogger("httpx2").setLevel(logging.WARNING)
        self._policy, scopes = policy, " ".join(dict.fromkeys(("openid", *policy.scopes)))
        self._client = _Client(
            FrameworkIntegration("sso"),
            client_id=policy.client_id,
            client_secret=policy.client_secret and policy.client_secret.get_secret_value(),
            server_metadata_url=f"{policy.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={"scope": scopes, "code_challenge_method": "S256", "timeout": TIMEOUT_SECONDS},
        )

    def sign_in_url(self, secret: str, callback: str) -> str:
        derived = {purpose: _derived(secret, purpose) for purpose in ("state", "nonce", "code_verifier")}
        with _translated():
            return self._client.create_authorization_url(callback, **derived)["url"]

    def identify(self, secret: str, callback: str, answer: Mapping[str, str]) -> Identity:
        """Finishes a sign-in. `answer` is the query with which the provider sent the browser back."""
        if not (secret and hmac.compare_digest(answer.get("state", "").encode(), _derived(secret, "state").encode())):
            raise Unauthorized("This sign-in was begun in another tab or browser, or too long ago. Try again.")
        if "code" not in answer:
            cause = answer.get("error_description") or answer.get("error", "no reason given")
            raise Unauthorized(f"The identity provider refused the sign-in: {cause}")
        with _translated():
            verifier = _derived(secret, "code_verifier")
            tokens = self._client.fetch_access_token(callback, code=answer["code"], code_verifier=verifier)
            if not (claims := self._client.parse_id_token(tokens, _derived(secret, "nonce"))):
                raise Unauthorized("The identity provider sent no ID token")
            return self._identity({**tokens, "userinfo": claims}, claims)

    def confirm(self, tokens: dict[str, Any]) -> Identity:
        """Asks again about a user who is signed in. Raises `Unauthorized` if their tokens no longer serve."""
        with _translated():
            if not (refresh_token := tokens.get("refresh_token")):
                return self._identity(tokens, {})
            renewed = self._client.fetch_access_token(grant_type="refresh_token", refresh_token=refresh_token)
            claims = self._client.parse_refreshed_id_token(renewed, tokens["userinfo"])
            return self._identity(tokens | renewed, claims or {})

    def _identity(self, tokens: dict[str, Any], claims: Claims) -> Identity:
        """Takes the groups from the ID token's `claims`, or else from the UserInfo endpoint."""
        policy, first, has_id_token = self._policy, tokens["userinfo"], bool(claims)
        if self._groups(claims) is None and "userinfo_endpoint" in self._client.load_server_metadata():
            claims = {**claims, **self._client.userinfo(token=tokens)}
        if (groups := self._groups(claims)) is None and self._groups(first) is not None and not has_id_token:
            raise Unauthorized("The provider gives groups only in an ID token, and has given no new one")
        roles = (Role.admin, policy.admin_groups), (Role.analyst, policy.analyst_groups)
        role = next((role for role, wanted in roles if any(group in wanted for group in groups or ())), None)
        name = next(str(found) for claim in _NAME_CLAIMS if (found := claims.get(claim) or first.get(claim)))
        return Identity(f"{first['iss']} {first['sub']}", name, role, tokens)

    def _groups(self, claims: Claims) -> list[Any] | None:
        """Returns None if the claim is absent. Its name may be a dotted path, or have dots of its own."""
        name = self._policy.groups_claim
        value: Any = claims
        for key in [name] if name in claims else name.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        return value if value is None or isinstance(value, list) else [value]


def _derived(secret: str, purpose: str) -> str:
    return hmac.new(secret.encode(), purpose.encode(), "sha256").hexdigest()


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except AuthlibBaseError as error:
        raise Unauthorized(f"The identity provider's answer was not accepted: {error}") from error
    except (httpx2.HTTPError, ValueError) as error:
        if isinstance(error, httpx2.HTTPStatusError) and error.response.status_code in (401, 403):
            raise Unauthorized("The identity provider no longer accepts this sign-in") from error
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise Unavailable(f"The identity provider does not answer ({cause}). Local accounts still work.") from error
