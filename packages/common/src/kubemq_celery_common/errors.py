"""The errors and the warning that the integration raises."""

import functools
import warnings

__all__ = [
    "AuthenticationFailed",
    "ConfigurationError",
    "ConnectionFailed",
    "KubeMQError",
    "KubeMQWarning",
    "Refused",
    "TimedOut",
    "TooLarge",
    "as_connection_error",
    "warn_once",
]


class KubeMQError(Exception):
    """Base class of the errors below."""


class ConfigurationError(KubeMQError, ValueError):
    """A URL or an option cannot be used."""


class ConnectionFailed(KubeMQError):
    """The server is unreachable or did not answer. What was sent may have been stored."""


class AuthenticationFailed(ConnectionFailed):
    """The token was rejected or the TLS handshake failed."""


class TimedOut(ConnectionFailed):
    """One call ran out of time. The connection may well be sound."""


class Refused(KubeMQError):
    """The request was turned down, so repeating it unchanged is unlikely to help."""


class TooLarge(Refused):
    """A request or a reply is over a size limit, ours or the server's."""


class KubeMQWarning(UserWarning):
    """Work goes on, but perhaps not as the user meant."""


def as_connection_error(error: Exception) -> ConnectionFailed:
    """Return what stopped a background thread as an error after which Kombu reconnects."""
    if isinstance(error, ConnectionFailed):
        return error
    text = str(error) if isinstance(error, KubeMQError) else f"A KubeMQ thread died: {error!r}"
    failure = ConnectionFailed(text)
    failure.__cause__ = error
    return failure


@functools.lru_cache(maxsize=1024)
def warn_once(text: str) -> None:
    """Warn about something that every new connection would otherwise report again."""
    warnings.warn(text, KubeMQWarning, stacklevel=2)
