"""Doing something anew after each lost connection, for as long as a command runs."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from kubemq_celery_common import AuthenticationFailed, ConnectionFailed
from kubemq_celery_common.timings import timings

from .._store.readers import Visitor, visit
from .connecting import connect
from .output import warn


def watch(app: Any, job: Callable[[Visitor], AbstractContextManager[object]]) -> NoReturn:
    """The job's block lasts for as long as the connection does."""
    was_up = True
    while True:
        try:
            with visit(connect(app)) as visitor, job(visitor):
                was_up, member, beat = True, visitor.claims.member, threading.Event()
                member.on_beat.append(beat.set)
                while not member.error:
                    beat.wait()
                    beat.clear()
                raise member.error
        except AuthenticationFailed:
            raise
        except ConnectionFailed as error:
            if was_up:
                warn(f"Waiting for the server. {error}")
            was_up = False
            time.sleep(timings.beat)
