"""The app of a test: the project's own or a plain one, on the broker under test or on none."""

import contextlib
import importlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import pytest
from celery import Celery
from celery.app.utils import find_app
from celery.contrib.testing.app import setup_default_app
from celery.local import Proxy

from .._broker import Broker
from .._options import AUTO, KUBEMQ, OWN, explained, require
from .._real_time import real_time_in
from .redirect import pinned, redirected
from .timeline import Timeline, timeline_of

# Options that belong to the server for which they were written. So do all that start with tls_.
_OF_THE_OLD_SERVER = (
    "auth_token",
    "auth_token_file",
    "proxy",
    "global_keyprefix",
    "queue_name_prefix",
)

#: This module compares a new task's ETA with the clock by which Celery wrote it: the user's.
_READS_ETAS = "kubemq_celery._store.queues"

#: The apps that are on a broker under test, each with that broker's timeline.
running: dict[Any, Timeline] = {}


def import_app(name: str, root: Path) -> Any:
    """Find an app as ``celery -A`` would from `root`."""
    name, source = "".join(name.split()), f"kubemq_app = {name}"
    sys.path.append(str(root))
    try:
        # Celery would report a missing name as a missing module.
        found = resolve_name(name) if ":" in name else find_app(name, imp=importlib.import_module)
    except Exception as error:  # noqa: BLE001 - importing it runs the project's code
        lost = isinstance(error, ImportError | AttributeError)
        hint = ". Give MODULE:NAME, and check pythonpath" if lost else ""
        raise ValueError(f"{source}: {type(error).__name__}: {error}{hint}") from None
    return as_app(found, source)


def as_app(value: object, source: str) -> Any:
    if isinstance(value, Proxy):
        value = value._get_current_object()
    if not isinstance(value, Celery):
        hint = "; call a factory in a fixture named kubemq_app" if callable(value) else ""
        raise ValueError(f"{source} gives {value!r}, which is not a Celery app{hint}")
    return value


def kept_backend(app: Any, choice: str) -> object:
    """The app's own result backend if it stays in use during tests, or else None.

    Django's backends write to the test's own database or cache, so by default they stay.
    """
    backend = app.backend_cls or app.conf.result_backend or "disabled"
    stays = choice == OWN or (choice == AUTO and str(backend).strip().startswith("django"))
    return backend if stays else None


@contextlib.contextmanager
def cut_off(app: Any, backend_choice: str = AUTO) -> Iterator[None]:
    """Within the block, what `app` sends stays in memory, and so do results that would leave it."""
    configured = app.backend_cls or app.conf.result_backend or "disabled"
    backend = kept_backend(app, OWN if configured == "disabled" else backend_choice)
    backend = backend or "cache+memory://"
    with (
        redirected(app, {"broker_url": "memory://", "result_backend": backend}),
        pinned(app, "memory://", backend),
    ):
        yield


@contextlib.contextmanager
def running_app(
    broker: Broker, prefix: str, own: Any = None, backend_choice: str = AUTO
) -> Iterator[Any]:
    """The project's `own` app, or one whose channels start with `prefix`, as the current app."""
    app = own or _plain_app(prefix)
    if own:
        # Importing the task modules can change settings, which must outlast this test.
        app.loader.init_worker()
    with (
        on_broker(app, broker, prefix if own else None, backend_choice if own else KUBEMQ),
        setup_default_app(app),
    ):
        app.set_current()
        app.set_default()
        yield app


@contextlib.contextmanager
def on_broker(app: Any, broker: Broker, prefix: str | None, backend_choice: str) -> Iterator[None]:
    """Within the block, `app` uses `broker`.

    An app that we did not make comes with a `prefix`, which is its namespace on a shared server.
    """
    if broker._timeline and running.get(app) is broker._timeline:
        yield  # Two fixtures give the same app.
        return
    kept = kept_backend(app, backend_choice)
    modules = ["kubemq_celery.transport", "kubemq_celery_common"]
    modules += [] if kept else ["kubemq_celery_backend"]
    with explained():
        require("a Celery fixture", *(name.partition(".")[0] for name in modules))
    options = {
        "auth_token": broker._settings.token,
        "tls_ca_file": broker._settings.tls_ca_file or broker._settings.tls_cert_file,
        "namespace": prefix.rstrip("-") if prefix and broker._is_shared else None,
    }
    options = {name: value for name, value in options.items() if value}
    settings = {
        "broker_url": broker.url,
        "result_backend": kept or broker.url,
        "broker_connection_retry_on_startup": True,
        "task_always_eager": False,
        "worker_hijack_root_logger": False,
        "worker_state_db": None,
    }
    for key in ["broker_transport_options"] + (
        [] if kept else ["result_backend_transport_options"]
    ):
        settings[key] = {**_portable(app.conf[key] or {}, options), **options}

    with (
        real_time_in(*modules, but=_READS_ETAS),
        timeline_of(broker) as timeline,
        redirected(app, settings),
        pinned(app, broker.url, kept or broker.url) if prefix else contextlib.nullcontext(),
        pytest.MonkeyPatch.context() as patch,
    ):
        _add_to_connections(app, options)
        patch.setitem(running, app, timeline)
        patch.setattr(timeline, "apps", [*timeline.apps, app])
        yield


def _plain_app(prefix: str) -> Any:
    app = Celery("kubemq.tests", set_as_current=False)
    app.conf.update(
        task_default_queue=f"{prefix}celery",
        control_exchange=f"{prefix}celery",
        event_exchange=f"{prefix}celeryev",
        result_backend_transport_options={"result_channel_prefix": f"{prefix}result-"},
    )
    return app


def transport_option(app: Any, name: str) -> str:
    """Read an option of the app's broker, however it was typed."""
    given = app.conf.broker_transport_options or {}
    options = {str(key).strip().lower(): value for key, value in given.items()}
    return str(options.get(name) or "").strip()


def _portable(options: Mapping[str, Any], replaced: Iterable[str]) -> dict[str, Any]:
    dropped = {*_OF_THE_OLD_SERVER, *replaced}
    return {
        key: value
        for key, value in options.items()
        if (name := str(key).strip().lower()) not in dropped and name[:4] != "tls_"
    }


def _add_to_connections(app: Any, options: Mapping[str, object]) -> None:
    """These options hold even in a test that replaces ``broker_transport_options``."""
    connect = app.amqp.Connection

    def connect_with_options(*args: Any, **kwargs: Any) -> Any:
        kwargs["transport_options"] = {**options, **(kwargs.get("transport_options") or {})}
        return connect(*args, **kwargs)

    app.amqp.Connection = connect_with_options
