"""The pytest hooks, marker and fixtures. Nothing slow is imported until a fixture is used."""

import contextlib
import importlib
import uuid
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from ._modes import Supplier
from ._options import OPTIONS, Options, add_options, explained, require, uses_session_broker
from ._real_time import real_time_in
from ._settings import Settings, UnsupportedSetting

if TYPE_CHECKING:
    from ._broker import Broker

_SUPPLIER = pytest.StashKey[Supplier]()
_APP = pytest.StashKey[Any]()
_BROKER = pytest.StashKey["Broker"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "kubemq(only=None, **settings): run only on the 'fake' or a 'real' KubeMQ broker, "
        "and give the broker these settings",
    )
    config.stash[OPTIONS] = options = Options.of(config)
    config.stash[_SUPPLIER] = supplier = Supplier(options.mode, options.profile)
    config.add_cleanup(supplier.close)
    if options.celery:
        _take_over_celerys_fixtures(config.pluginmanager)


def _take_over_celerys_fixtures(plugins: pytest.PytestPluginManager) -> None:
    try:
        require("--kubemq-celery", "celery", "kubemq_celery")
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    # Of two fixtures with one name, pytest uses that of the plugin that it registered later.
    if not plugins.is_registered(celerys := importlib.import_module("celery.contrib.pytest")):
        plugins.register(celerys, celerys.__name__)
    plugins.import_plugin("pytest_kubemq._celery_plugin")


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, object, object]:
    """Take the project's app off its own broker, before a test module can send to that."""
    config = session.config
    if not (name := config.getini("kubemq_app").strip()):
        return (yield)
    try:
        require("kubemq_app", "celery")
        from ._celery.app import cut_off, import_app

        app = config.stash[_APP] = import_app(name, config.rootpath)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    config.add_cleanup((stack := contextlib.ExitStack()).close)
    backend = config.stash[OPTIONS].result_backend
    stack.enter_context(cut_off(app, backend))
    collected = yield
    # What the tests imported may have configured it again.
    stack.enter_context(cut_off(app, backend))
    return collected


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and (broker := item.stash.get(_BROKER, None)):
        report.sections.append(("KubeMQ broker", broker._report()))
        if broker._timeline:
            report.sections.append(("Celery tasks", broker._timeline.report()))
    return report


def _read_markers(item: pytest.Item) -> tuple[str | None, dict[str, object]]:
    """A test's restriction and broker settings. The marker nearest to the test wins."""
    settings: dict[str, object] = {}
    try:
        for marker in reversed(list(item.iter_markers("kubemq"))):
            if marker.args:
                raise ValueError(f"it takes keywords only, as in only={marker.args[0]!r}")
            settings.update(marker.kwargs)
        given = settings.pop("only", None)
        only = None if given is None else str(given).strip().lower()
        if only not in (None, "fake", "real"):
            raise ValueError(f"only must be 'fake' or 'real', not {given!r}")
        Settings.read(settings)
    except ValueError as error:
        raise pytest.fail.Exception(f"bad kubemq marker: {error}", pytrace=False) from None
    return only, settings


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("kubemq") is None:
        return
    only, _ = _read_markers(item)
    on_fake = item.config.stash[_SUPPLIER].mode == "fake"
    if only == "fake" and not on_fake:
        item.add_marker(pytest.mark.skip(reason="runs only on the fake KubeMQ broker"))
    if only == "real" and on_fake:
        item.add_marker(pytest.mark.skip(reason="needs a real KubeMQ server; see --kubemq"))


@contextlib.contextmanager
def _supplied(config: pytest.Config, settings: dict[str, object]) -> Iterator["Broker"]:
    from ._broker import BrokerError

    # gRPC sets deadlines by Python's clock and meets them by libc's.
    with real_time_in("grpc._channel", "grpc._server"), contextlib.ExitStack() as stack:
        try:
            broker = stack.enter_context(config.stash[_SUPPLIER].broker(settings))
        except UnsupportedSetting as reason:
            pytest.skip(str(reason))
        except BrokerError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        yield broker


def _new_prefix() -> str:
    return f"test-{uuid.uuid4().hex[:12]}-"


@pytest.fixture(scope="session")
def kubemq_session_broker(pytestconfig: pytest.Config) -> Iterator["Broker"]:
    """A running KubeMQ broker that keeps its contents from test to test."""
    with _supplied(pytestconfig, {}) as broker:
        yield broker


@pytest.fixture(scope="session")
def kubemq_session_url(kubemq_session_broker: "Broker") -> str:
    """The session broker's ``kubemq://HOST:PORT``, for a fixture such as `celery_config`."""
    return kubemq_session_broker.url


@pytest.fixture(scope="session")
def _kubemq_session_prefix() -> str:
    return _new_prefix()


@pytest.fixture
def kubemq_broker(request: pytest.FixtureRequest) -> Iterator["Broker"]:
    """A running KubeMQ broker. In the fake and process modes it is this test's own, and empty.

    In a test that also uses the session's broker, it is that one.
    """
    _, settings = _read_markers(request.node)
    with contextlib.ExitStack() as stack:
        if not uses_session_broker(request):
            broker = stack.enter_context(_supplied(request.config, settings))
        elif settings:
            problem = f"cannot set {', '.join(settings)} on the session's broker, which it uses"
            pytest.fail(f"this test's kubemq marker {problem}", pytrace=False)
        else:
            broker = request.getfixturevalue("kubemq_session_broker")
        request.node.stash[_BROKER] = broker
        yield broker
        del request.node.stash[_BROKER]


@pytest.fixture
def kubemq_address(kubemq_broker: "Broker") -> str:
    """The broker's ``HOST:PORT``."""
    return kubemq_broker.address


@pytest.fixture
def kubemq_url(kubemq_broker: "Broker") -> str:
    """The broker's ``kubemq://HOST:PORT``."""
    return kubemq_broker.url


@pytest.fixture
def kubemq_prefix() -> str:
    """A start for channel names that no other test uses, such as ``test-3f9c0a1b2d4e-``."""
    return _new_prefix()


@pytest.fixture
def kubemq_app(pytestconfig: pytest.Config) -> Any:
    """The app that the ini setting names, or None. Override this to call an app factory."""
    return pytestconfig.stash.get(_APP, None)


@pytest.fixture
def kubemq_celery_app(
    pytestconfig: pytest.Config, kubemq_app: Any, kubemq_broker: "Broker", kubemq_prefix: str
) -> Iterator[Any]:
    """`kubemq_app` or else a plain app, with the broker as its transport and result backend."""
    with explained():
        require("kubemq_celery_app", "celery")
        from ._celery.app import as_app, running_app

        own = None if kubemq_app is None else as_app(kubemq_app, "the fixture kubemq_app")
    backend = pytestconfig.stash[OPTIONS].result_backend
    with running_app(kubemq_broker, kubemq_prefix, own, backend) as app:
        yield app


@pytest.fixture(autouse=True)
def _kubemq_follow_broker(request: pytest.FixtureRequest) -> None:
    """A test that has a broker expects to find the project's tasks on it, and it in a report."""
    if uses_session_broker(request):
        request.getfixturevalue("kubemq_broker")
    if _APP in request.config.stash and "kubemq_broker" in request.fixturenames:
        request.getfixturevalue("kubemq_celery_app")


@pytest.fixture
def kubemq_celery_worker(kubemq_app: Any, kubemq_celery_app: Any) -> Iterator[Any]:
    """A worker for `kubemq_celery_app`, running in a thread of this process."""
    from ._celery import running_worker

    with running_worker(kubemq_celery_app, follows_tasks=kubemq_app is not None) as worker:
        yield worker
