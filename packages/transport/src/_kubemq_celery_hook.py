"""Makes ``kubemq://`` resolve in any program that uses Kombu, with no import in that program.

Kombu has no entry point for transports. So ``kubemq_celery.pth`` has Python import this module as
it starts, and the module waits for Kombu to be imported. It is outside the package, and imports
only what Python has loaded already, because every process in the environment pays for it.

A program that uses another broker gains two tables' entries, and its workers one signal receiver.
Our changes to Celery and Flower are made only once the program has loaded KubeMQ's code.
"""

import sys

TYPE_CHECKING = False  # Importing `typing` would take longer than all of this.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Kombu and Celery look a scheme up just as it was typed, so each spelling needs an alias.
_SCHEMES = [
    space + name for name in ("kubemq", "KUBEMQ", "KubeMQ", "Kubemq") for space in ("", " ")
]

#: What to call, by the name of the module whose import it waits for.
_waiting: "dict[str, list[Callable[[], None]]]" = {}


def when_imported(names: "Sequence[str]", callback: "Callable[[], None]") -> None:
    """Call `callback` as soon as all of these modules have been imported, which may be now."""
    if missing := [name for name in names if sys.modules.get(name) is None]:
        first, *others = missing
        _waiting.setdefault(first, []).append(lambda: when_imported(others, callback))
    else:
        callback()


class _Finder:
    """Has the other finders find an awaited module, and puts a `_Loader` around their loader."""

    def __init__(self) -> None:
        # Monitoring agents have finders like this one, which ask all the others in their turn.
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in _waiting or name in self._finding:
            return None
        from importlib.util import find_spec

        self._finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Loads a module with its own loader, and then calls what was waiting for it."""

    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for callback in _waiting.pop(self._spec.name, ()):
            callback()


def _name_the_transport() -> None:
    schemes = [*_SCHEMES, "kubemq+tls", "kubemq+async"]
    aliases = sys.modules["kombu.transport"].TRANSPORT_ALIASES
    aliases.update(dict.fromkeys(schemes, "kubemq_celery.transport:Transport"))


def _name_the_backend() -> None:
    aliases = sys.modules["celery.app.backends"].BACKEND_ALIASES
    aliases.update(dict.fromkeys(_SCHEMES, "kubemq_celery.backend:KubeMQResultBackend"))


def _watch_for_workers() -> None:
    # A gevent worker with a kubemq+tls:// URL has not loaded its transport when it sends this.
    sys.modules["celery.signals"].worker_init.connect(_on_worker_init)


def _on_worker_init(sender: "Any", **_: object) -> None:
    if sender.app.connection_for_read().get_transport_cls().driver_type == "kubemq":
        from kubemq_celery._celery import worker

        worker.install(sender.app)


def _patch_the_program() -> None:
    from kubemq_celery import _celery

    _celery.register()


sys.meta_path.insert(0, _Finder())
when_imported(["kombu.transport"], _name_the_transport)
when_imported(["celery.app.backends"], _name_the_backend)
when_imported(["celery.worker.worker"], _watch_for_workers)
# Both the transport and the result backend import the client.
when_imported(["kubemq_celery_common.client", "celery.app.base"], _patch_the_program)
