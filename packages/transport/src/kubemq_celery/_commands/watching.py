"""Doing something anew after each start of the server, for as long as a command runs."""

import queue
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, NoReturn

from kubemq_celery_common import AuthenticationFailed, ConnectionFailed

from .._store.queues import Queues
from .connecting import connect

_PING_EVERY = 0.5

#: It lasts while the server stays up, and is given a call with which any thread can end it.
Job = Callable[[Queues, Callable[[Exception], None]], AbstractContextManager[object]]


def watch(app: Any, job: Job, warn: Callable[[str], None]) -> NoReturn:
    was_up = True
    while True:
        failures: queue.Queue[Exception] = queue.Queue()
        try:
            server = connect(app)
            start = server.client.ping()
            with job(server, failures.put):
                was_up = True
                while server.client.ping() == start:
                    with suppress(queue.Empty):
                        raise failures.get(timeout=_PING_EVERY)
        except AuthenticationFailed:
            raise
        except ConnectionFailed as error:
            if was_up:
                warn(f"Waiting for the server. {error}")
            was_up = False
            time.sleep(_PING_EVERY)
