"""With ``--kubemq-celery``, the fixtures of ``celery.contrib.pytest`` use the test's broker.

The apps are still Celery's, or whatever a project has put under their names. The workers are ours,
so that `advance` can wait for them.
"""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

import pytest
from celery import Celery
from celery.local import Proxy

from ._options import OPTIONS, uses_session_broker

_APP_FIXTURES = ("celery_app", "celery_session_app")


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: "pytest.FixtureDef[object]", request: pytest.FixtureRequest
) -> Generator[None, Any, Any]:
    """A fixture of ours with the same name would be hidden by a project's own."""
    if fixturedef.argname not in _APP_FIXTURES:
        return (yield)
    from ._celery.app import on_broker

    for_one_test = request.scope == "function"
    broker = request.getfixturevalue("kubemq_broker" if for_one_test else "kubemq_session_broker")
    # On a shared server, a test's app and the session's worker must have one namespace.
    alone = for_one_test and not uses_session_broker(request)
    prefix = request.getfixturevalue("kubemq_prefix" if alone else "_kubemq_session_prefix")
    value = yield
    app = value._get_current_object() if isinstance(value, Proxy) else value
    if isinstance(app, Celery):
        request.addfinalizer((stack := contextlib.ExitStack()).close)
        backend = request.config.stash[OPTIONS].result_backend
        stack.enter_context(on_broker(app, broker, prefix, backend))
    return value


@contextlib.contextmanager
def _worker(
    app: Any, modules: Iterable[str], pool: object, parameters: Mapping[str, Any]
) -> Iterator[Any]:
    from ._celery import running_worker

    app = app._get_current_object() if isinstance(app, Proxy) else app
    for module in modules:
        app.loader.import_task_module(module)
    with running_worker(app, **{"pool": pool, **parameters}) as worker:
        yield worker


@pytest.fixture
def celery_worker(
    celery_app: Any,
    celery_includes: Iterable[str],
    celery_worker_pool: object,
    celery_worker_parameters: Mapping[str, Any],
) -> Iterator[Any]:
    """A worker for `celery_app` on the test's KubeMQ broker, in a thread of this process."""
    with _worker(celery_app, celery_includes, celery_worker_pool, celery_worker_parameters) as made:
        yield made


@pytest.fixture(scope="session")
def celery_session_worker(
    celery_session_app: Any,
    celery_includes: Iterable[str],
    celery_class_tasks: Iterable[object],
    celery_worker_pool: object,
    celery_worker_parameters: Mapping[str, Any],
) -> Iterator[Any]:
    """A worker for `celery_session_app` on the session's KubeMQ broker."""
    app = celery_session_app
    for task in celery_class_tasks:
        app.register_task(task)
    with _worker(app, celery_includes, celery_worker_pool, celery_worker_parameters) as made:
        yield made
