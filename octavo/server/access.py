"""Request authorization, and the limit on a body's size."""

import hmac
import ipaddress
from http import HTTPStatus
from urllib.parse import urlsplit

from fastapi import Request

from octavo.server.errors import APIError

MAX_REQUEST_BYTES = 8 * 10**6


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def authorize_request(request: Request, api_key: str | None) -> None:
    """Require the API key or, if the server has none, a request that no web page on another site could have sent."""
    if api_key is not None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.encode("latin-1"), api_key.encode()):
            raise APIError(HTTPStatus.UNAUTHORIZED, "the Authorization header lacks the server's API key")
        return
    # Origin reveals a cross-site request, and Host reveals DNS rebinding.
    urls = [f"//{request.headers.get('host', '')}", *request.headers.getlist("origin")]
    if not all(map(_is_loopback_url, urls)):
        raise APIError(HTTPStatus.FORBIDDEN, "without --api-key, the Host and Origin headers must name loopback")


async def read_body(request: Request) -> bytes:
    body = bytearray()
    declared_bytes = int(request.headers.get("content-length", 0))
    if declared_bytes <= MAX_REQUEST_BYTES:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_REQUEST_BYTES:
                break
    if max(declared_bytes, len(body)) > MAX_REQUEST_BYTES:
        raise APIError(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body exceeds the limit of {MAX_REQUEST_BYTES:,} bytes"
        )
    return bytes(body)


def _is_loopback_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False
