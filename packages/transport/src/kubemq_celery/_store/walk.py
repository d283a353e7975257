"""Going through a shared channel from outside its consumers, a page and a turn at a time."""

import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message

from .._model.channels import ALL_RUNGS, is_rung
from .pager import PAGE_MESSAGES, Page, Pager, largest
from .turn import Turn

T = TypeVar("T")

_EVERYTHING = 2**31 - 1


def turn_at(client: Client, channel: str) -> Turn:
    return Turn(client, ALL_RUNGS if is_rung(channel) else channel, client.ping().started)


def walk(
    client: Client,
    channel: str,
    total: int | None,
    settle: Callable[[Page], T],
    most: int = PAGE_MESSAGES,
) -> Iterator[T]:
    """Pass `total` messages to `settle`, oldest first, or fewer if none comes for a second.

    What it returns is yielded once the page is confirmed and the turn passed on, so the caller
    may dawdle or stop. What it leaves unsettled stays at the head, and would be met again.
    """
    turn, left, count, size = turn_at(client, channel), math.inf if total is None else total, 1, 0
    with _pager(client) as pager:
        while left > 0:
            with turn.held():
                started = time.monotonic()
                with pager.take(channel, int(min(count, left)), size) as page:
                    waited = time.monotonic() - started
                    outcome = settle(page)
            yield outcome
            # A short page that came quickly was filled by expired messages.
            if len(page.messages) < page.asked and waited > 0.9:
                return
            left -= page.asked
            count, size = min(count * 8, most), largest(page.messages)


def oldest(client: Client, channel: str, count: int = 1) -> list[Message]:
    """Return up to a page of the oldest messages, and leave them in their places."""
    with _pager(client) as pager, turn_at(client, channel).held():
        with pager.take(channel, 1) as page:
            size = largest(page.messages)
        if size and count > 1:
            with pager.take(channel, count, size) as page:
                pass
    return page.messages


def count_by_holding(client: Client, channel: str) -> int:
    """Count a channel that the server cannot report on. It takes a second."""
    with turn_at(client, channel).held(), client.downstream() as stream:
        taken = stream.get(channel, _EVERYTHING)
        stream.release(taken)
        stream.confirm(taken)
    return len(taken.messages)


def _pager(client: Client) -> Pager:
    # A page that runs out of time is not tried again here, so it gets a Get's and a move's.
    return Pager(client, shared=True, hold=2 * client.settings.connection_timeout)
