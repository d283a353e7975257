"""Reading ``kubemq[+tls]://[:token@]host[:port][/namespace]``. No error repeats the token."""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from . import values
from .errors import ConfigurationError

__all__ = ["DEFAULT_PORT", "format_address", "parse_url"]

DEFAULT_PORT = 50000

# Kombu and Celery cut the scheme at "+" and pass on what follows it.
_USES_TLS = {
    "kubemq": False,
    "kubemq+tls": True,
    "tls": True,
    "kubemq+async": False,
    "async": False,
}


class Url(NamedTuple):
    host: str
    port: int
    tls: bool
    token: str
    namespace: str


def parse_url(url: str) -> Url:
    scheme, found, rest = url.strip().partition("://")
    if not found:
        raise _bad("it must start with kubemq:// or kubemq+tls://")
    if scheme.lower() not in _USES_TLS:
        raise _bad(f"the scheme must be kubemq or kubemq+tls, not {scheme!r}")
    if re.search(r"[/?#].*@", rest):
        raise _bad("'/', '?' and '#' in the token must be percent-encoded")
    try:
        parts = urlsplit(f"//{rest}")
        port = parts.port
    except ValueError:
        port = 0
    if port == 0:
        raise _bad("the port must be a number from 1 to 65535, and an IPv6 host needs [brackets]")
    if parts.username and parts.password is None:
        raise _bad("the token goes after a colon, as in kubemq://:token@host")
    if parts.query or parts.fragment:
        raise _bad("it takes no query; give options in the transport options")
    host = unquote(parts.hostname or "localhost")
    if not re.fullmatch(r"[\w.:%-]+", host):
        raise _bad(f"{host!r} is not a host name")
    token, namespace = unquote(parts.password or ""), _namespace(parts.path)
    return Url(host, port or DEFAULT_PORT, _USES_TLS[scheme.lower()], token, namespace)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _namespace(path: str) -> str:
    # RabbitMQ's default virtual host is written "//" or "/%2F", and is no namespace.
    name = unquote(path).strip().strip("/")
    try:
        return name and values.label(name)
    except ValueError as expected:
        raise _bad(f"the path is the namespace, which must be {expected}, not {name!r}") from None


def _bad(reason: str) -> ConfigurationError:
    return ConfigurationError(f"Bad KubeMQ URL: {reason}")
