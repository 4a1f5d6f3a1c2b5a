"""Authentication, and the middleware that applies it and turns refusals into responses."""

import hmac
import ipaddress
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from athena.serve.limits import HTTPError

_BEARER_PREFIX = re.compile("^bearer +", re.IGNORECASE)  # the scheme is case-insensitive


@dataclass(frozen=True)
class AccessPolicy:
    """Which requests the server answers.

    Attributes:
        api_key: The key that a request must have, if any.
        local_only: Whether, without an `api_key`, the Host header must name a loopback address.
    """

    api_key: str | None = field(repr=False)
    local_only: bool

    def is_authorized(self, headers: Headers) -> bool:
        """Return whether a request with `headers` may use the model."""
        if self.api_key:
            key = headers.get("x-api-key") or _BEARER_PREFIX.sub("", headers.get("authorization", ""))
            return hmac.compare_digest(key.encode("latin-1"), self.api_key.encode())
        # By DNS rebinding, a web page could otherwise point its own name at loopback and read the responses.
        return not self.local_only or _is_loopback_authority(headers.get("host", ""))

    def require_authorization(self, headers: Headers) -> None:
        """Raise `HTTPError` unless a request with `headers` may use the model."""
        if self.is_authorized(headers):
            return
        if self.api_key:
            raise HTTPError(401, "Send the API key as 'Authorization: Bearer KEY'.", {"WWW-Authenticate": "Bearer"})
        raise HTTPError(421, "Without an API key, this server answers only requests for localhost.")


class AccessMiddleware:
    """Applies `policy` to every route of `app` except /health, and sends the response for an `HTTPError`."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self.app = app
        self.policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # The path of a mounted application includes the mount point.
            if scope["type"] == "http" and scope["path"] not in ("/health", scope.get("root_path", "") + "/health"):
                self.policy.require_authorization(Headers(scope=scope))
            await self.app(scope, receive, send)
        except HTTPError as error:
            await JSONResponse({"detail": error.detail}, error.status, error.headers)(scope, receive, send)


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _is_loopback_authority(authority: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{authority}").hostname or "")
    except ValueError:
        return False
