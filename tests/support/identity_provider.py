"""A real OpenID Connect provider on loopback: Django OAuth Toolkit, with Django's own users, groups and sign-in page.

It requires PKCE, and each of its refresh tokens serves once. Run as a module, this is the server.
"""

import json
import secrets
import sys
from contextlib import contextmanager
from pathlib import Path
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIServer, make_server

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from fraudstream.sandbox.processes import free_ports
from fraudstream.sandbox.servers import Server

CLIENT_ID, CLIENT_SECRET, PASSWORD = "console", secrets.token_hex(16), secrets.token_hex(16)
_SIGN_IN_PAGE = '<form method="post" action="">{% csrf_token %}{{ form }}<button>Continue</button></form>'


class IdentityProvider(Server):
    def __init__(self, folder):
        (port,) = free_ports(1)
        super().__init__("Provider", folder, port, [sys.executable, "-P", __file__, str(port), folder])
        self.url = f"http://127.0.0.1:{port}"
        self.issuer = f"{self.url}/o"

    def register(self, *callbacks):
        self._post("client", client_id=CLIENT_ID, client_secret=CLIENT_SECRET, redirect_uris=" ".join(callbacks))

    def set_user(self, name, *groups, **others):
        """`others` are fields of Django's user. Its `first_name`, if any, is given out as its preferred name.

        Its `last_name` lists what the provider withholds: `refresh_token`, and the groups in `id_token` or `userinfo`.
        """
        self._post("user", username=name, password=PASSWORD, groups=groups, **others)

    def revoke_tokens(self, name):
        self._post("revoke", username=name)

    def _post(self, path, **values):
        httpx.post(f"{self.url}/{path}", json=values, trust_env=False, timeout=60).raise_for_status()


@contextmanager
def identity_provider(folder):
    key = rsa.generate_private_key(65537, 2048)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (folder / "key.pem").write_bytes(key.private_bytes(*form))
    provider = IdentityProvider(folder)
    provider.start()
    try:
        yield provider
    finally:
        provider.kill()


def _configure(folder):
    import django
    from django.conf import settings

    loader = ("django.template.loaders.locmem.Loader", {"registration/login.html": _SIGN_IN_PAGE})
    settings.configure(
        SECRET_KEY=(folder / "key.pem").read_text(),
        ALLOWED_HOSTS=["127.0.0.1"],
        ROOT_URLCONF=__name__,
        LOGIN_URL="/login",
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": folder / "provider.db"}},
        INSTALLED_APPS=[*(f"django.contrib.{app}" for app in ("auth", "contenttypes", "sessions")), "oauth2_provider"],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
        ],
        TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates", "OPTIONS": {"loaders": [loader]}}],
        PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
        OAUTH2_PROVIDER={
            "OIDC_ENABLED": True,
            "OIDC_RSA_PRIVATE_KEY": (folder / "key.pem").read_text(),
            "OAUTH2_VALIDATOR_CLASS": "__main__.Validator",
            "SCOPES": dict.fromkeys(("openid", "profile", "email"), ""),
        },
    )
    django.setup()


def _routes():
    from django.contrib.auth.models import Group, User
    from django.contrib.auth.views import LoginView
    from django.http import HttpResponse
    from django.urls import include, path
    from oauth2_provider.models import Application, RefreshToken

    def client(client_id, client_secret, redirect_uris):
        kind = {"client_type": "confidential", "authorization_grant_type": "authorization-code", "algorithm": "RS256"}
        found, _ = Application.objects.get_or_create(client_id=client_id, skip_authorization=True, **kind)
        found.client_secret, found.redirect_uris = client_secret, f"{found.redirect_uris} {redirect_uris}".strip()
        found.save()

    def user(username, password, groups, **others):
        found, _ = User.objects.update_or_create(username=username, defaults=others)
        if not found.password:
            found.set_password(password)
            found.save()
        found.groups.set(Group.objects.get_or_create(name=name)[0] for name in groups)

    def revoke(username):
        for token in RefreshToken.objects.filter(user__username=username):
            token.revoke()

    def view(action):
        return path(action.__name__, lambda request: action(**json.loads(request.body)) or HttpResponse())

    standard = [path("o/", include("oauth2_provider.urls")), path("login", LoginView.as_view())]
    return [*standard, *map(view, (client, user, revoke))]


if __name__ == "__main__":
    _configure(Path(sys.argv[2]))
    from django.core.management import call_command
    from django.core.wsgi import get_wsgi_application
    from oauth2_provider.oauth2_validators import OAuth2Validator

    class Validator(OAuth2Validator):
        oidc_claim_scope = None

        def get_additional_claims(self, request):
            return {"preferred_username": request.user.first_name or request.user.username}

        def get_id_token_dictionary(self, token, token_handler, request):
            claims, expiry = super().get_id_token_dictionary(token, token_handler, request)
            return claims | self.groups(request.user, "id_token"), expiry

        def get_userinfo_claims(self, request):
            # Some providers name themselves here too, as in an ID token.
            issuer = {"iss": f"http://127.0.0.1:{sys.argv[1]}/o"}
            return super().get_userinfo_claims(request) | issuer | self.groups(request.user, "userinfo")

        def save_bearer_token(self, token, request, *arguments, **named):
            if "refresh_token" in request.user.last_name:
                del token["refresh_token"]
            super().save_bearer_token(token, request, *arguments, **named)

        def groups(self, user, place):
            names = [*map(str, user.groups.all())]
            return {} if place in user.last_name else {"groups": names, "realm_access": {"roles": names}}

    class ThreadingServer(ThreadingMixIn, WSGIServer):
        """A browser opens connections that it does not use, which would hold up a single thread."""

    urlpatterns = _routes()
    call_command("migrate", verbosity=0)
    make_server("127.0.0.1", int(sys.argv[1]), get_wsgi_application(), ThreadingServer).serve_forever()
