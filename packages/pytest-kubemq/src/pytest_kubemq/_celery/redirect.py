"""Pointing a Celery app elsewhere for a while, and putting it back."""

import contextlib
import copy
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import pytest
from kombu import pools
from kombu.utils.objects import cached_property

# Celery prefers these to an app's own settings, so they would send tasks to someone's real broker.
_OVERRIDING_VARIABLES = (
    "CELERY_BROKER_URL",
    "CELERY_BROKER_READ_URL",
    "CELERY_BROKER_WRITE_URL",
    "CELERY_RESULT_BACKEND",
    "TEST_BROKER",
)
# The settings besides broker_url that say where the broker is, and how to get in.
_OF_THE_OLD_BROKER = {
    "broker_read_url": None,
    "broker_write_url": None,
    "broker_transport": None,
    "broker_port": None,
    "broker_user": None,
    "broker_password": None,
    "broker_vhost": None,
    "broker_use_ssl": False,
}


@contextlib.contextmanager
def redirected(app: Any, settings: Mapping[str, object]) -> Iterator[None]:
    """Give `app` these settings, and none of what it has built on its own.

    Afterwards it has all of that back, and has lost whatever was set within the block.
    """
    conf = app.conf.finalize()
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for variable in _OVERRIDING_VARIABLES:
            patch.delenv(variable, raising=False)

        stack.enter_context(_restored(conf.changes))
        for key, value in {**_OF_THE_OLD_BROKER, **settings}.items():
            conf[key] = value
            if conf.prefix and conf[key] != value:  # Django's CELERY_ names can take precedence.
                conf[f"{conf.prefix}{key}".upper()] = value

        amqp = vars(app.amqp)
        stack.enter_context(_restored(amqp))
        for name in list(amqp):
            if isinstance(getattr(type(app.amqp), name, None), cached_property):
                del amqp[name]
        amqp.update(_producer_pool=None, _rtable=None)

        for name in ("control", "events", "_connection"):
            patch.setitem(vars(app), name, None)  # So that one made meanwhile is removed too.
            del vars(app)[name]
        patch.setattr(app, "_pool", None)
        patch.setattr(app, "backend_cls", None)
        patch.setattr(app, "_backend_cache", None)
        patch.setattr(app, "_local", threading.local())  # It holds each thread's backend.
        # A worker adds the transport's steps, which no other kind of broker would survive.
        patch.setattr(app, "steps", copy.deepcopy(app.steps))
        stack.callback(_close_pools, app, settings["broker_url"])
        yield


@contextlib.contextmanager
def pinned(app: Any, broker_url: str, backend: object) -> Iterator[None]:
    """Keep `app` on a broker and a backend even if it is configured again, as by a factory."""

    def connect(url: object, *args: Any, **kwargs: Any) -> Any:
        if url != broker_url and url in (app.conf.broker_read_url, app.conf.broker_write_url):
            warnings.warn("pytest-kubemq ignores a broker_url set during tests", stacklevel=3)
            url = broker_url
        return type(app)._connection(app, url, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(app), "_connection", connect)
        patch.setattr(app, "backend_cls", backend)
        yield


@contextlib.contextmanager
def _restored(mapping: dict[str, Any]) -> Iterator[None]:
    before = dict(mapping)
    try:
        yield
    finally:
        mapping.clear()
        mapping.update(before)


def _close_pools(app: Any, url: object) -> None:
    """Kombu keeps an app's pooled connections in globals, which closing the app leaves open."""
    groups: tuple[Any, ...] = (pools.producers, pools.connections)
    # A test may have changed the options after the app made its pool.
    made = [app._pool.connection] if app._pool else []
    for connection in (*made, app.connection_for_write(url)):
        for group in groups:
            group[connection].force_close_all()
            del group[connection]
