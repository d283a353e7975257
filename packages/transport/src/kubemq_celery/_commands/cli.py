"""What all commands share: their common options, the app, and how they report errors."""

import contextlib
import logging
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click
from kombu.exceptions import OperationalError

from kubemq_celery_common import KubeMQError

from .output import printable

if TYPE_CHECKING:
    from .._store.readers import Visitor

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON for scripts.")
queues_option = click.option(
    "-Q", "--queues", "names", help="Queues, separated by commas. By default, all that are known."
)


def current_app() -> Any:
    return click.get_current_context().obj.app


@contextlib.contextmanager
def visiting(namespace: str | None = None) -> Iterator["Visitor"]:
    from .._store.readers import visit
    from .connecting import connect

    with clear_errors(), visit(connect(current_app(), namespace)) as visitor:
        yield visitor


@contextlib.contextmanager
def clear_errors() -> Iterator[None]:
    try:
        yield
    except (KubeMQError, OperationalError) as error:
        raise click.ClickException(printable(error)) from error


@contextlib.contextmanager
def service() -> Iterator[None]:
    """Log what happens, and end quietly when told to stop."""
    logging.basicConfig(format="[%(asctime)s: %(levelname)s] %(message)s")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with clear_errors(), contextlib.suppress(KeyboardInterrupt):
        yield


def split(names: str | None) -> list[str]:
    return [name.strip() for name in (names or "").split(",") if name.strip()]
