"""Waiting for results on an event loop."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

from celery import states
from celery.result import AsyncResult, ResultSet, assert_will_not_block

from kubemq_celery_common import ConnectionFailed

from ._backend import KubeMQResultBackend
from ._format.notices import Notice
from ._values import Value, Values
from ._wait.freshness import note_news
from ._wait.watchlist import Finished, Watchlist

#: Seconds past the timeout that a read may take, so that a timeout of 0 still finds a result.
_LAST_READ = 1.0


async def aget(result: Any, timeout: float | None = None, propagate: bool = True) -> Any:
    """Wait for a task or a group, and return what its ``get()`` would.

    It raises ``celery.exceptions.TimeoutError`` after `timeout` seconds. With `propagate`, it
    raises the exception of a task that failed. Cancelling it leaves the task alone.
    """
    if not isinstance(result, AsyncResult | ResultSet):
        raise TypeError(f"aget() takes an AsyncResult or a GroupResult, not {result!r}")
    wanted = [node for node in _leaves(result) if not node.ignored]
    # A task never runs if an earlier link of its chain has failed.
    earlier = list(_ancestors(result)) if propagate and isinstance(result, AsyncResult) else []
    if wanted and not all(node._cache for node in wanted):
        assert_will_not_block()
        await _wait(wanted, earlier, math.inf if timeout is None else float(timeout), propagate)
    if propagate and wanted:
        for node in filter(_failed, [*reversed(earlier), *wanted]):
            node.maybe_throw()
    return _value(result)


async def _wait(wanted: list[Any], earlier: list[Any], timeout: float, stop: bool) -> None:
    """Fill the caches of the wanted results. With `stop`, a failure ends that early."""
    backend = next(node.backend for node in wanted if not node._cache)
    if not isinstance(backend, KubeMQResultBackend):
        raise TypeError(f"aget() needs the KubeMQ result backend, not {type(backend).__name__}")
    if stop and any(map(_failed, [*earlier, *wanted])):
        return
    nodes: dict[str, list[Any]] = {}
    for node in (*earlier, *wanted):
        if not node._cache:
            nodes.setdefault(backend._settings.task_key(node.id), []).append(node)
    left = {backend._settings.task_key(node.id) for node in wanted} & nodes.keys()
    watchlist = backend._watchlist(nodes, timeout=timeout)
    with contextlib.closing(_Wait(backend._process.values, watchlist)) as wait:
        while left:
            if watchlist.overdue:
                raise watchlist.timeout_error()
            for key, meta in await wait.step():
                left.discard(key)
                for node in nodes[key]:
                    node._maybe_set_cache(dict(meta))
                if stop and meta["status"] in states.PROPAGATE_STATES:
                    left.clear()
    note_news()


class _Wait:
    def __init__(self, store: Values, watchlist: Watchlist) -> None:
        self._store, self._list = store, watchlist
        self._loop = asyncio.get_running_loop()
        self._notices: list[Notice | None] = []
        self._wake = asyncio.Event()
        self._listener = store.listener
        watchlist.doubt(self._listener.join(self._hear, watchlist.pending))

    def close(self) -> None:
        self._listener.leave(self._hear)

    async def step(self) -> list[Finished]:
        """Wait for notices or read, and return the tasks that have ended."""
        if (idle := self._list.next_read - time.monotonic()) > 0:
            timer = self._loop.call_later(idle, self._wake.set)
            try:
                await self._wake.wait()
            finally:
                timer.cancel()
        self._wake.clear()
        notices, self._notices = self._notices, []
        finished = [each for notice in notices for each in self._list.hear(notice)]
        if not finished and time.monotonic() >= self._list.next_read:
            finished += await self._read()
        return finished

    async def _read(self) -> list[Finished]:
        keys, since = self._list.begin_read()
        reading = _Batch.join(self._store, keys, since)
        left = max(self._list.deadline - time.monotonic(), 0) + _LAST_READ
        await asyncio.wait([reading], timeout=None if left == math.inf else left)
        if not reading.done():
            raise self._list.timeout_error()
        values, error = reading.result()
        finished = [each for key in keys for each in self._list.see(key, values.get(key, Value()))]
        if error is None or all(key in values for key in keys):
            self._list.end_read()
        elif isinstance(error, ConnectionFailed):
            self._list.fail_read(error)
        else:
            raise error
        return finished

    def _hear(self, notice: Notice | None) -> None:
        with contextlib.suppress(RuntimeError):  # The loop was closed with this wait unfinished.
            self._loop.call_soon_threadsafe(self._take, notice)

    def _take(self, notice: Notice | None) -> None:
        self._notices.append(notice)
        self._wake.set()


_Outcome = tuple[dict[str, Value], Exception | None]


class _Batch:
    """The reads of many waiters, done as one. A loop's batches take turns on one thread."""

    _latest: "dict[tuple[asyncio.AbstractEventLoop, Values], _Batch]" = {}  # noqa: RUF012

    @classmethod
    def join(cls, store: Values, keys: Iterable[str], since: float) -> "asyncio.Task[_Outcome]":
        place = asyncio.get_running_loop(), store
        batch = cls._latest.get(place)
        if batch is None or batch._begun or batch._task.done():
            batch = cls._latest[place] = cls(place, batch._task if batch else None)
        batch._keys.update(keys)
        batch._since = max(batch._since, since)
        return batch._task

    def __init__(
        self,
        place: tuple[asyncio.AbstractEventLoop, Values],
        previous: "asyncio.Task[_Outcome] | None",
    ) -> None:
        self._place, self._store = place, place[1]
        self._keys: set[str] = set()
        self._since, self._begun = 0.0, False
        self._task = asyncio.create_task(self._run(previous))
        self._task.add_done_callback(self._retire)

    async def _run(self, previous: "asyncio.Task[_Outcome] | None") -> _Outcome:
        if previous:
            await asyncio.wait([previous])
        self._begun = True
        return await asyncio.to_thread(self._read)

    def _retire(self, task: object) -> None:
        if self._latest.get(self._place) is self:
            del self._latest[self._place]

    def _read(self) -> _Outcome:
        store, values = self._store, {}
        listener = store.listener
        since = self._since if listener.active else math.inf
        try:
            listener.connect()
            for key, value in store.read(self._keys, since):
                values[key] = value
        except Exception as error:  # noqa: BLE001 - raised in each waiter that it concerns
            return values, error
        return values, None


def _leaves(result: Any) -> Iterator[Any]:
    if isinstance(result, ResultSet):
        for member in result.results:
            yield from _leaves(member)
    else:
        yield result


def _ancestors(result: Any) -> Iterator[Any]:
    for parent in result._parents():
        yield from _leaves(parent)


def _failed(node: Any) -> bool:
    return bool(node._cache) and node._cache["status"] in states.PROPAGATE_STATES


def _value(result: Any) -> Any:
    if isinstance(result, ResultSet):
        return [_value(member) for member in result.results]
    return None if result.ignored else result._cache["result"]
