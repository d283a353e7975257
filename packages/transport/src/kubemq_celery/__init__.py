"""Celery and Kombu on KubeMQ.

Installing this package registers ``kubemq://`` and ``kubemq+tls://``. Importing it does the same
where Python reads no ``.pth`` files, as in a frozen program. gRPC is loaded on first use.
"""

from importlib import import_module, metadata
from typing import TYPE_CHECKING

import _kubemq_celery_hook  # noqa: F401

if TYPE_CHECKING:
    from .backend import KubeMQResultBackend as KubeMQResultBackend
    from .transport import Channel, Transport

    __version__: str

# The backend is a distribution of its own, so a star import must not need it.
__all__ = ["Channel", "Transport", "__version__"]

_MODULES = {"Channel": ".transport", "Transport": ".transport", "KubeMQResultBackend": ".backend"}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return metadata.version("kubemq-celery-transport")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
