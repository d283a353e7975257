"""What a user chooses for a whole run: by a flag, or else a variable, or else an ini setting."""

import contextlib
import dataclasses
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import pytest

from ._modes import read_mode
from ._settings import COMMUNITY, checked, flag, profile_name

_T = TypeVar("_T")

#: Where an app's results go: to its own backend, to the test's broker, or whichever suits it.
OWN, KUBEMQ, AUTO = "own", "kubemq", "auto"

OPTIONS = pytest.StashKey["Options"]()


def add_options(parser: pytest.Parser) -> None:
    def add(name: str, summary: str, metavar: str) -> None:
        parser.getgroup("kubemq").addoption(_flag(name), metavar=metavar, help=summary)
        parser.addini(name, help=summary)

    summary = "the KubeMQ broker to test on: fake (the default), process, container or HOST:PORT"
    add("kubemq", summary, metavar="MODE")
    summary = "the kind of KubeMQ server to imitate or expect: community (the default) or current"
    add("kubemq_profile", summary, metavar="PROFILE")
    summary = "run Celery's own fixtures, such as celery_app and celery_worker, on that broker"
    parser.getgroup("kubemq").addoption(
        "--kubemq-celery", action="store_const", const="true", help=summary
    )
    parser.addini("kubemq_celery", help=summary, type="bool", default=False)
    summary = "where results go: kubemq, the app's own backend, or auto (own only if Django's)"
    add("kubemq_result_backend", summary, metavar="auto|own|kubemq")
    parser.addini("kubemq_app", help="the project's Celery app, as MODULE:NAME")


@dataclasses.dataclass(frozen=True)
class Options:
    mode: str
    profile: str
    celery: bool
    result_backend: str

    @classmethod
    def of(cls, config: pytest.Config) -> "Options":
        def choice(name: str, default: str, what: str, read: Callable[[object], _T]) -> _T:
            return _choice(config, name, default, lambda text: checked(what, text, read))

        return cls(
            _choice(config, "kubemq", "fake", read_mode),
            choice("kubemq_profile", COMMUNITY, "the profile", profile_name),
            choice("kubemq_celery", "false", "it", flag),
            choice("kubemq_result_backend", AUTO, "it", _backend_choice),
        )


def uses_session_broker(request: pytest.FixtureRequest) -> bool:
    """Whether a test needs the session's broker, which is then its only one."""
    names = {"kubemq_session_broker"}
    if request.config.stash[OPTIONS].celery:
        names.add("celery_session_app")
    return not names.isdisjoint(request.fixturenames)


def require(user: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ValueError(
                f"{user} cannot import {module}: "
                "install kubemq-celery-transport and kubemq-celery-backend"
            )


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Fail the test with the text of a ValueError, which says all, and with no traceback."""
    try:
        yield
    except ValueError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def _backend_choice(value: object) -> str:
    if (name := str(value).strip().lower()) not in (AUTO, OWN, KUBEMQ):
        raise ValueError(f"{AUTO}, {OWN} or {KUBEMQ}")
    return name


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _choice(config: pytest.Config, name: str, default: str, read: Callable[[str], _T]) -> _T:
    variable, setting = f"PYTEST_{name.upper()}", f"the ini setting {name}"
    try:
        in_the_file = str(config.getini(name))
    except (ValueError, TypeError, pytest.UsageError) as error:
        raise pytest.UsageError(f"{setting}: {error}") from None
    choices = {
        _flag(name): config.getoption(name),
        variable: os.environ.get(variable),
        setting: in_the_file,
        "the default": default,
    }
    source, value = next((each, text) for each, text in choices.items() if text and text.strip())
    try:
        return read(value)
    except ValueError as error:
        raise pytest.UsageError(f"{source}: {error}") from None
