"""Celery and Kombu on KubeMQ.

Importing this package registers ``kubemq://`` and ``kubemq+tls://``. gRPC is loaded on first use.
"""

from importlib import import_module, metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING

from kombu.transport import TRANSPORT_ALIASES

from kubemq_celery_common.names import SCHEME_SPELLINGS

if TYPE_CHECKING:
    from .backend import KubeMQResultBackend as KubeMQResultBackend
    from .transport import Channel, Transport

    __version__: str

# The backend is a distribution of its own, so a star import must not need it.
__all__ = ["Channel", "Transport", "__version__"]

_MODULES = {"Channel": ".transport", "Transport": ".transport", "KubeMQResultBackend": ".backend"}

TRANSPORT_ALIASES.update(
    dict.fromkeys(
        (*SCHEME_SPELLINGS, "kubemq+tls", "kubemq+async"), "kubemq_celery.transport:Transport"
    )
)

if find_spec("celery"):
    from . import _celery

    _celery.register()


def __getattr__(name: str) -> object:
    if name == "__version__":
        return metadata.version("kubemq-celery-transport")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
