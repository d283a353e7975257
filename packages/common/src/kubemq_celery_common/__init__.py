"""What the KubeMQ transport and result backend for Celery share.

The names in this ``__all__`` are public. Those in a submodule's ``__all__`` are all that the two
distributions may import, and keep working for as long as this one's minor version stays the same.
Importing this package does not import gRPC.
"""

from . import _forks
from .errors import (
    AuthenticationFailed,
    ConfigurationError,
    ConnectionFailed,
    KubeMQError,
    KubeMQWarning,
    Refused,
)
from .names import sanitize_queue_name

__all__ = [
    "AuthenticationFailed",
    "ConfigurationError",
    "ConnectionFailed",
    "KubeMQError",
    "KubeMQWarning",
    "Refused",
    "sanitize_queue_name",
]

_forks.configure_grpc()
