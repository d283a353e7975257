"""One typed reading of the URL and options, for the transport and the backend alike."""

import difflib
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from . import values
from .errors import AuthenticationFailed, ConfigurationError, warn_once
from .names import in_namespace
from .url import format_address, parse_url

__all__ = ["SERVER_MAX_SIZE", "Settings", "option", "option_in"]

T = TypeVar("T")
S = TypeVar("S", bound="Settings")

#: The largest request that the server takes.
SERVER_MAX_SIZE = 100 * 2**20

# The keys of Celery's broker_use_ssl. Its Redis form has "ssl_" before each.
_SSL_KEYS = {
    "ca_certs": "tls_ca_file",
    "certfile": "tls_cert_file",
    "keyfile": "tls_key_file",
    "server_hostname": "tls_server_name",
}

#: The options by which Redis and SQS keep deployments apart. We do not take one for a namespace,
#: as that would hide the tasks that were queued while it was ignored.
_PREFIXES = ("global_keyprefix", "queue_name_prefix")


def option_in(options: Mapping[str, Any], name: str) -> str:
    """Return an option as text, however its name was typed, or nothing if it is not set."""
    given = (value for key, value in options.items() if str(key).strip().lower() == name)
    return "" if (value := next(given, None)) is None else str(value).strip()


def option(default: T, read: Callable[[object], T], *, secret: bool = False) -> T:
    """Declare a field of Settings, or of a subclass, that users set by its name."""
    return field(default=default, repr=not secret, metadata={"read": read})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to reach a server. The transport and the backend add their options in subclasses."""

    host: str
    port: int
    auth_token: str | Callable[[], str] = field(
        default="", repr=False, metadata={"read": values.text_or_callable}
    )
    auth_token_file: str = option("", values.file)
    #: gRPC would otherwise take one from http_proxy, which is there for the tasks' own calls.
    proxy: str = option("", values.text, secret=True)
    #: The client adds it to every channel's name, so no other code need know of it.
    namespace: str = option("", values.label)
    client_id_prefix: str = option("celery", values.text)
    connection_timeout: float = option(10.0, values.positive_seconds)
    max_send_size: int = option(SERVER_MAX_SIZE, values.positive_count)
    #: A reply can carry a batch of messages, each as large as a request.
    max_receive_size: int = option(2**31 - 1, values.positive_count)
    tls_enabled: bool = option(False, values.flag)
    tls_ca_file: str = option("", values.file)
    tls_cert_file: str = option("", values.file)
    tls_key_file: str = option("", values.file)
    tls_server_name: str = option("", values.text)
    grpc_keepalive_time: float = option(5.0, values.positive_seconds)
    grpc_keepalive_timeout: float = option(10.0, values.positive_seconds)
    #: How long the server keeps a message. It cannot be asked; this is its default.
    server_retention: float = option(86400.0, values.positive_seconds)

    #: Keys that Kombu or Celery keep in the same dictionary for their own use.
    FOREIGN: ClassVar[frozenset[str]] = frozenset()
    #: Options that are accepted but mean nothing here, each with the reason.
    OBSOLETE: ClassVar[dict[str, str]] = {
        "grpc_permit_without_calls": "a connection is checked with Ping calls, and only in use",
    }

    @classmethod
    def read(cls: type[S], url: str, options: Mapping[str, Any], use_ssl: object = None) -> S:
        """Read a URL, an options dictionary and Celery's ``broker_use_ssl``."""
        where = parse_url(url)
        given = cls._read_options({**_ssl_options(use_ssl), **options})
        given.setdefault("auth_token", where.token)
        namespace = given.setdefault("namespace", where.namespace)
        if where.namespace not in ("", namespace):
            raise ConfigurationError(
                f"The URL gives the namespace {where.namespace!r}, but the option 'namespace' is "
                f"{namespace!r}. Remove one of them."
            )
        implied = where.tls or use_ssl or any(given[key] for key in given if key.startswith("tls_"))
        if implied and not given.setdefault("tls_enabled", True):
            raise ConfigurationError("tls_enabled is false, but the URL or a setting asks for TLS")
        settings = cls(host=where.host, port=where.port, **given)
        for name in _PREFIXES:
            settings.need_namespace_for(name, option_in(options, name))
        return settings

    def need_namespace_for(self, name: str, value: str) -> None:
        """Raise if a setting that kept deployments apart on another broker is all that does."""
        if value and not self.namespace:
            raise ConfigurationError(
                f"{name} {value!r} does not keep deployments apart on KubeMQ. Give each a "
                "namespace, as in kubemq://HOST:PORT/NAMESPACE, and bring its queued tasks along "
                "with `celery kubemq move --from-namespace ''`. If the server has only this "
                f"deployment, you can remove {name} instead."
            )

    @classmethod
    def _read_options(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        known = {each.name: each for each in fields(cls) if each.metadata}
        given = {}
        for key, value in options.items():
            name = str(key).strip().lower()
            if name in cls.FOREIGN or name in _PREFIXES:
                continue
            if name in cls.OBSOLETE:
                warn_once(f"The KubeMQ option {name!r} has no effect: {cls.OBSOLETE[name]}.")
            elif name not in known:
                close = difflib.get_close_matches(name, known, n=1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                warn_once(f"Unknown KubeMQ option {key!r} is ignored.{hint}")
            elif value is not None and str(value).strip():
                try:
                    given[name] = known[name].metadata["read"](value)
                except ValueError as expected:
                    shown = repr(value) if known[name].repr else type(value).__name__
                    raise ConfigurationError(
                        f"The KubeMQ option {name!r} must be {expected}, not {shown}"
                    ) from None
        return given

    def __post_init__(self) -> None:
        if bool(self.tls_cert_file) != bool(self.tls_key_file):
            raise ConfigurationError("tls_cert_file and tls_key_file must be given together")
        if self.auth_token and self.auth_token_file:
            raise ConfigurationError("Give a token or auth_token_file, but not both")
        if self.proxy and not self.proxy.lower().startswith("http://"):
            raise ConfigurationError("The KubeMQ option 'proxy' must be an http:// URL")
        if isinstance(self.auth_token, str) and self.auth_token:
            self.token()

    @property
    def has_token(self) -> bool:
        return bool(self.auth_token or self.auth_token_file)

    def token(self) -> str:
        """Return the token as it is now, so that one from a file or a function can be rotated."""
        if self.auth_token_file:
            try:
                token = Path(self.auth_token_file).read_text("utf-8", errors="replace")
            except OSError as error:
                raise AuthenticationFailed(f"Cannot read auth_token_file: {error}") from None
        else:
            token = self.auth_token() if callable(self.auth_token) else self.auth_token
        if isinstance(token, str):
            # Notepad starts a file with a byte-order mark, and a secret made from the file has it.
            token = token.removeprefix("\N{BYTE ORDER MARK}").strip()
        if not (isinstance(token, str) and token.isascii() and token.isprintable()):
            source = "in auth_token_file" if self.auth_token_file else "(auth_token)"
            hint = ", saved as UTF-8" if self.auth_token_file else ""
            raise ConfigurationError(f"The token {source} must be printable ASCII{hint}")
        return token

    @property
    def address(self) -> str:
        return format_address(self.host, self.port)

    def on_server(self, channel: str) -> str:
        """Return the name under which the server has a channel."""
        return in_namespace(self.namespace, channel)

    def masked_url(self, mask: str = "**") -> str:
        scheme = "kubemq+tls" if self.tls_enabled else "kubemq"
        path = f"/{self.namespace}" if self.namespace else ""
        return f"{scheme}://{f':{mask}@' if self.has_token else ''}{self.address}{path}"

    def for_connection(self) -> "Settings":
        """Return these settings without a subclass's. Equal ones share a connection."""
        return Settings(**{each.name: getattr(self, each.name) for each in fields(Settings)})


def _ssl_options(use_ssl: object) -> dict[str, Any]:
    if not isinstance(use_ssl, Mapping):
        return {}
    options = {}
    for key, value in use_ssl.items():
        name = key.removeprefix("ssl_")
        if name in _SSL_KEYS:
            options[_SSL_KEYS[name]] = value
        elif name != "cert_reqs":
            warn_once(f"KubeMQ ignores {key!r} in broker_use_ssl.")
        elif value == ssl.CERT_NONE or "none" in str(value).lower():
            warn_once(f"KubeMQ ignores {key!r} in broker_use_ssl: it always verifies the server.")
    return options
