"""The pytest option, marker and fixtures. Nothing slow is imported until a fixture is used."""

import contextlib
import importlib.util
import os
import uuid
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from ._modes import Supplier, read_mode
from ._real_time import real_time_in
from ._settings import COMMUNITY, Settings, UnsupportedSetting, checked, profile_name

if TYPE_CHECKING:
    from ._broker import Broker

_SUPPLIER = pytest.StashKey[Supplier]()
_APP = pytest.StashKey[Any]()
_BROKER = pytest.StashKey["Broker"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    summary = "the KubeMQ broker to test on: fake (the default), process, container or HOST:PORT"
    parser.getgroup("kubemq").addoption("--kubemq", metavar="MODE", help=summary)
    parser.addini("kubemq", help=summary)
    summary = "the kind of KubeMQ server to imitate or expect: community (the default) or current"
    parser.getgroup("kubemq").addoption("--kubemq-profile", metavar="PROFILE", help=summary)
    parser.addini("kubemq_profile", help=summary)
    parser.addini("kubemq_app", help="the project's Celery app, as MODULE:NAME")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "kubemq(only=None, **settings): run only on the 'fake' or a 'real' KubeMQ broker, "
        "and give the broker these settings",
    )
    mode = _choice(config, "kubemq", "fake", read_mode)
    profile = _choice(
        config, "kubemq_profile", COMMUNITY, lambda text: checked("the profile", text, profile_name)
    )
    config.stash[_SUPPLIER] = supplier = Supplier(mode, profile)
    config.add_cleanup(supplier.close)


def _choice(config: pytest.Config, name: str, default: str, read: Callable[[str], str]) -> str:
    """Read an option, or else its variable, or else its ini setting."""
    variable = f"PYTEST_{name.upper()}"
    choices = {
        f"--{name.replace('_', '-')}": config.getoption(name),
        variable: os.environ.get(variable),
        f"the ini setting {name}": config.getini(name),
        "the default": default,
    }
    source, value = next((each, text) for each, text in choices.items() if text and text.strip())
    try:
        return read(value)
    except ValueError as error:
        raise pytest.UsageError(f"{source}: {error}") from None


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, object, object]:
    """Take the project's app off its own broker, before a test module can send to that."""
    config = session.config
    if not (name := config.getini("kubemq_app").strip()):
        return (yield)
    try:
        _require("kubemq_app", "celery")
        from ._celery.app import cut_off, import_app

        app = config.stash[_APP] = import_app(name, config.rootpath)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    config.add_cleanup((stack := contextlib.ExitStack()).close)
    stack.enter_context(cut_off(app))
    collected = yield
    stack.enter_context(cut_off(app))  # What the tests imported may have configured it again.
    return collected


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and (broker := item.stash.get(_BROKER, None)):
        report.sections.append(("KubeMQ broker", broker._report()))
        if broker._timeline:
            report.sections.append(("Celery tasks", broker._timeline.diary.text()))
    return report


def _require(user: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ValueError(
                f"{user} cannot import {module}: "
                "install kubemq-celery-transport and kubemq-celery-backend"
            )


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


@pytest.fixture
def kubemq_broker(request: pytest.FixtureRequest) -> Iterator["Broker"]:
    """A running KubeMQ broker. In the fake and process modes it is this test's own, and empty."""
    from ._broker import BrokerError

    _, settings = _read_markers(request.node)
    # gRPC sets deadlines by Python's clock and meets them by libc's.
    with real_time_in("grpc._channel", "grpc._server"), contextlib.ExitStack() as stack:
        try:
            broker = stack.enter_context(request.config.stash[_SUPPLIER].broker(settings))
        except UnsupportedSetting as reason:
            pytest.skip(str(reason))
        except BrokerError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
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
    return f"test-{uuid.uuid4().hex[:12]}-"


@pytest.fixture
def kubemq_app(pytestconfig: pytest.Config) -> Any:
    """The app that the ini setting names, or None. Override this to call an app factory."""
    return pytestconfig.stash.get(_APP, None)


@pytest.fixture
def kubemq_celery_app(
    kubemq_app: Any, kubemq_broker: "Broker", kubemq_prefix: str
) -> Iterator[Any]:
    """`kubemq_app` or else a plain app, with the broker as its transport and result backend."""
    try:
        _require("kubemq_celery_app", "celery", "kubemq_celery", "kubemq_celery_backend")
        from ._celery.app import as_app, running_app

        own = None if kubemq_app is None else as_app(kubemq_app, "the fixture kubemq_app")
    except ValueError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    with running_app(kubemq_broker, kubemq_prefix, own) as app:
        yield app


@pytest.fixture(autouse=True)
def _kubemq_app_follows_broker(request: pytest.FixtureRequest) -> None:
    """A test that has a broker expects to find the project's tasks on it."""
    if _APP in request.config.stash and "kubemq_broker" in request.fixturenames:
        request.getfixturevalue("kubemq_celery_app")


@pytest.fixture
def kubemq_celery_worker(kubemq_celery_app: Any) -> Iterator[Any]:
    """A worker for `kubemq_celery_app`, running in a thread of this process."""
    from ._celery import running_worker

    with running_worker(kubemq_celery_app) as worker:
        yield worker
