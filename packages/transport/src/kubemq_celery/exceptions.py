"""The errors and the warning that the transport and the backend raise."""

from kubemq_celery_common import (
    AuthenticationFailed,
    ConfigurationError,
    ConnectionFailed,
    KubeMQError,
    KubeMQWarning,
    Refused,
)

__all__ = [
    "AuthenticationFailed",
    "ConfigurationError",
    "ConnectionFailed",
    "KubeMQError",
    "KubeMQWarning",
    "Refused",
]
