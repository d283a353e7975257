"""Celery's result backend interface, on top of values, waits and chords."""

import logging
import math
import os
import time
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from celery import states
from celery.backends.base import KeyValueStoreBackend
from celery.exceptions import SoftTimeLimitExceeded
from celery.result import GroupResult, ResultSet
from kombu.exceptions import EncodeError
from kombu.utils.encoding import bytes_to_str, ensure_bytes
from kombu.utils.functional import retry_over_time

from kubemq_celery_common import (
    AuthenticationFailed,
    ConfigurationError,
    ConnectionFailed,
    Refused,
    values,
)
from kubemq_celery_common.errors import TooLarge, warn_once

from . import _chord_body
from ._chords import Chords
from ._format.entries import Entry, Kind, new_id
from ._format.states import decode_group, decode_state
from ._format.tally import line
from ._notices import new_ids
from ._settings import BackendSettings
from ._store.log import Recovering
from ._values import Values
from ._wait.blocking import Wait
from ._wait.callbacks import Callbacks
from ._wait.freshness import SingleReads
from ._wait.watchlist import Meta, Watchlist

logger = logging.getLogger(__package__)

T = TypeVar("T")

#: Seconds after which a write is not tried again, unless ``retry_policy`` says otherwise.
_RETRY_TIMEOUT = 120
_RECOVERY_PAUSE = 0.5


class ResultNotStored(EncodeError):  # type: ignore[misc]
    """A state is too large, or was refused. Celery fails a task whose result it cannot encode."""


class _Process(NamedTuple):
    """The parts that have locks or threads, which a forked child must not inherit."""

    values: Values
    reads: SingleReads
    chords: Chords


class KubeMQResultBackend(KeyValueStoreBackend):  # type: ignore[misc]
    """Keeps task states, saved groups and chords on KubeMQ.

    The URL is ``kubemq[+tls]://[:token@]host[:port]``, and the options are read from
    ``result_backend_transport_options``. Threads and forked processes may share an instance.
    """

    supports_autoexpire = True
    supports_failure_expires = True
    supports_native_join = True
    supports_result_compression = True

    def __init__(self, app: Any, url: str | None = None, **kwargs: Any) -> None:
        super().__init__(app, url=url, **kwargs)
        self.thread_safe = True
        self._settings = BackendSettings.of_app(url or "kubemq://", app.conf)
        self._processes: dict[int, _Process] = {}
        self._callbacks = Callbacks(self)
        options = app.conf.result_backend_transport_options or {}
        self.retry_policy = {
            **KeyValueStoreBackend.retry_policy,
            "timeout": _RETRY_TIMEOUT,
            **options.get("retry_policy", {}),
        }
        self._lifetime = self._read_lifetime("result_expires", self.expires)
        failures = app.conf.get("result_failure_expires")
        self._failure_lifetime = (
            self._lifetime
            if failures is None
            else self._read_lifetime("result_failure_expires", failures)
        )
        chords = app.conf.get("result_chord_expires")
        self._chord_lifetime = (
            None if chords is None else self._read_lifetime("result_chord_expires", chords)
        )

    def _add_global_keyprefix(self) -> None:
        """Keys have no such prefix here. The settings warn of one."""

    @property
    def _process(self) -> _Process:
        if not (process := self._processes.get(os.getpid())):
            values = Values(self._settings)
            chords = Chords(values.log, self._persist, self._chord_lifetime or math.inf)
            process = _Process(values, SingleReads(values), chords)
            process = self._processes.setdefault(os.getpid(), process)
        return process

    def __reduce__(self, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return super().__reduce__(
            args, {**(kwargs or {}), "url": self.url, "expires": self.expires}
        )

    def as_uri(self, include_password: bool = False) -> str:
        if include_password and self.url:
            # Celery has cut "kubemq+" from the front of a TLS URL.
            return f"kubemq+{self.url}" if self.url.lower().startswith("tls:") else str(self.url)
        return self._settings.masked_url()

    def exception_safe_to_retry(self, exc: BaseException) -> bool:
        return isinstance(exc, ConnectionFailed) and not isinstance(exc, AuthenticationFailed)

    # States

    def _store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: str | None = None,
        request: Any = None,
        **kwargs: Any,
    ) -> Any:
        meta = self._get_result_meta(result, state, traceback, request)
        try:
            self._store_meta(task_id, meta, request)
        except ResultNotStored as error:
            if state not in states.EXCEPTION_STATES:
                raise
            # Celery has nothing left to try after a failure, so the task would stay PENDING.
            logger.error("%s", error)
            stand_in = self.prepare_exception(EncodeError(str(error)))
            self._store_meta(task_id, self._get_result_meta(stand_in, state, None, None), request)
        return result

    def _store_meta(self, task_id: str, meta: Meta, request: Any) -> None:
        state, key = meta["status"], self._settings.task_key(task_id)
        in_chord = bool(getattr(request, "chord", None))
        lifetime = self._failure_lifetime if state == states.FAILURE else self._lifetime
        if in_chord and lifetime and self._chord_lifetime is not None:
            lifetime = self._chord_lifetime and max(lifetime, self._chord_lifetime)
        what = f"The {state} state of task {task_id}"
        body = self._encode_within_limit({**meta, "task_id": bytes_to_str(task_id)}, what)
        # As on Celery's other backends, a success outlasts whatever a second delivery reports.
        entry = Entry(key, Kind.FINAL if state == states.SUCCESS else Kind.VALUE, body, lifetime)
        redelivered = (getattr(request, "delivery_info", None) or {}).get("redelivered")
        doubtful = state in states.READY_STATES and bool(redelivered or state != states.SUCCESS)
        values, reads, _ = self._process
        try:
            # It is the body of a chord that is waited for, not its members.
            self._persist(lambda: values.write(entry, urgent=not in_chord, doubtful=doubtful))
        except Refused as error:
            raise ResultNotStored(f"{what} was not stored. {error}") from error
        # One revoke command would otherwise spend the whole budget on tasks that never ran.
        unseen = state == states.REVOKED and request is None
        values.copy(entry, outcome=state in states.READY_STATES and not unseen)
        reads.note_write(key, task_id)

    def _get_task_meta_for(self, task_id: str) -> Meta:
        body = self._read(self._settings.task_key(task_id), task_id)
        return decode_state(self, body) if body else {"status": states.PENDING, "result": None}

    def task_result_exists(self, task_id: str) -> bool:
        return bool(self._read(self._settings.task_key(task_id)))

    def _restore_group(self, group_id: str) -> Meta | None:
        body = self._read(self._settings.group_key(group_id))
        return {"result": decode_group(self, body)} if body else None

    def _check_round_trip(self) -> None:
        """Write, read and erase a value, for ``celery kubemq doctor``. It raises if that fails."""
        entry = Entry(self._settings.group_key("doctor", new_id()), Kind.VALUE, b"check", 60)
        self._process.values.write(entry)
        if self._read(entry.key) != entry.body:
            raise Refused("KubeMQ confirmed a result, but does not show it")
        self._process.values.erase(entry.key)

    def _forget_as_read(self, task_id: str, since: float) -> None:
        """Like `forget`, for ``celery kubemq``. A read that began after `since` is not repeated."""
        key = self._settings.task_key(task_id)
        self._cache.pop(task_id, None)
        self._persist(lambda: self._process.values.erase(key, since))

    # Keys and values

    def get_key_for_task(self, task_id: str, key: str = "") -> bytes:
        return self._settings.task_key(task_id).encode() + ensure_bytes(key)  # type: ignore[no-any-return]

    def get_key_for_group(self, group_id: str, key: str = "") -> bytes:
        return self._settings.group_key(group_id).encode() + ensure_bytes(key)  # type: ignore[no-any-return]

    def get(self, key: str | bytes) -> bytes | None:
        return self._read(bytes_to_str(key)) or None

    def mget(self, keys: Iterable[str | bytes]) -> list[bytes | None]:
        names = [bytes_to_str(each) for each in keys]
        found = self._patiently(lambda: dict(self._process.values.read(dict.fromkeys(names))))
        return [found[each].body or None for each in names]

    def set(self, key: str | bytes, value: str | bytes) -> None:
        body = self._within_limit(ensure_bytes(value), f"The value of {bytes_to_str(key)}")
        entry = Entry(bytes_to_str(key), Kind.VALUE, body, self._lifetime)
        self._persist(lambda: self._process.values.write(entry))
        self._process.reads.note_write(entry.key, None)

    def delete(self, key: str | bytes) -> None:
        self._persist(lambda: self._process.values.erase(bytes_to_str(key)))
        self._process.reads.note_write(bytes_to_str(key), None)

    # Waiting

    @property
    def is_async(self) -> bool:
        return True

    def on_task_call(self, producer: Any, task_id: str) -> None:
        key = self._settings.task_key(task_id)
        self._process.values.listener.expect(key, is_new=new_ids.is_new(task_id))

    def add_pending_result(self, result: Any, weak: bool = False) -> Any:
        self._process.reads.add_member(self._settings.task_key(result.id), result)
        self._callbacks.add(result, weak)
        return result

    def wait_for_pending(
        self, result: Any, callback: Any = None, propagate: bool = True, **kwargs: Any
    ) -> Any:
        for _, meta in self.get_many([result.id], **kwargs):
            result._maybe_set_cache(meta)
            if meta["status"] in states.PROPAGATE_STATES and kwargs.get("on_interval"):
                # As on Redis, get() prefers the error of the parent that caused this one.
                kwargs["on_interval"]()
        return result.maybe_throw(callback=callback, propagate=propagate)

    def iter_native(self, result: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        waiting: dict[str, list[Any]] = {}
        for node in result.results:
            if isinstance(node, ResultSet):
                yield node.id, node.results
            elif node._cache:
                yield node.id, node._cache
            else:
                waiting.setdefault(node.id, []).append(node)
        for task_id, meta in self.get_many(waiting, **kwargs):
            for node in waiting[task_id]:
                yield task_id, node._maybe_set_cache(dict(meta))

    def get_many(
        self,
        task_ids: Iterable[str],
        timeout: float | None = None,
        interval: float | None = 0.5,
        no_ack: bool = True,
        on_message: Callable[[Meta], object] | None = None,
        on_interval: Callable[[], object] | None = None,
        max_iterations: int | None = None,
        READY_STATES: Container[str] = states.READY_STATES,
    ) -> Iterator[tuple[str, Meta]]:
        """Yield the ID and the final state of each task, as it ends.

        With `max_iterations`, stop without an error when that many polls would have been made.
        """
        self._ensure_not_eager()
        interval = 0.5 if interval is None else interval
        timeout = math.inf if timeout is None else timeout
        last_poll = (max_iterations - 1) * interval if max_iterations else math.inf
        ids = {self._settings.task_key(task_id): task_id for task_id in task_ids}
        watchlist = self._watchlist(
            ids, timeout=min(timeout, last_poll), on_message=on_message, ready_states=READY_STATES
        )
        for key, meta in Wait(self._process.values, watchlist, interval, on_interval):
            yield ids[key], meta
        if watchlist.pending and timeout <= last_poll:
            raise watchlist.timeout_error()

    def _watchlist(self, keys: Iterable[str], **options: Any) -> Watchlist:
        decode = partial(decode_state, self)
        return Watchlist(keys, decode, recheck=self._settings.peek_timeout, **options)

    # Chords

    def apply_chord(self, header_result_args: Any, body: Any, **kwargs: Any) -> None:
        group_id, results = header_result_args
        # Celery's lazy list for a generator is left unread, as its members are not yet sent.
        known = results if type(results) in (list, tuple) else ()
        nested = any(isinstance(each, GroupResult) for each in known)
        self._record(group_id, "opened", size=0 if nested else len(known))
        if nested:
            structure = {"result": self.app.GroupResult(group_id, results).as_tuple()}
            self._record(group_id, "structure", ensure_bytes(self.encode(structure)))

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        self._record(group_id, "size", size=chord_size)

    def add_to_chord(self, chord_id: str, result: Any) -> None:
        self._record(chord_id, "added")

    def on_chord_part_return(self, request: Any, state: str, result: Any, **kwargs: Any) -> None:
        if not (request.id and request.group):
            return
        key = self._settings.chord_key(request.group)

        def report(payload: bytes) -> None:
            self._process.chords.report(
                line(key, "part", payload, task=str(request.id), position=request.group_index),
                fire=partial(_chord_body.send, self, request),
                fail=partial(_chord_body.fail, self, request),
            )

        try:
            what = f"The result of task {request.id}"
            report(self._encode_within_limit([state, self.encode_result(result, state)], what))
        except (ResultNotStored, TooLarge) as error:
            failure = [states.FAILURE, self.prepare_exception(EncodeError(str(error)))]
            report(ensure_bytes(self.encode(failure)))

    def _record(self, group_id: str, what: str, body: bytes = b"", **fields: object) -> None:
        self._process.chords.record(self._settings.chord_key(group_id), what, body, **fields)

    # Storage

    def _read(self, key: str, task_id: object = None) -> bytes:
        return self._patiently(lambda: self._process.reads.read(key, task_id)).body

    def _patiently(self, read: Callable[[], T]) -> T:
        """Give a shard that is being salvaged as long as a call would get."""
        deadline = time.monotonic() + self._settings.connection_timeout
        while True:
            try:
                return read()
            except Recovering:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_RECOVERY_PAUSE)

    def _encode_within_limit(self, value: object, what: str) -> bytes:
        try:
            body = ensure_bytes(self.encode(value))
        except EncodeError as error:
            # Kombu blames the value for whatever is raised while it encodes.
            if isinstance(error.__context__, SoftTimeLimitExceeded):
                raise error.__context__ from None
            raise
        return self._within_limit(body, what)

    def _within_limit(self, body: bytes, what: str) -> bytes:
        if len(body) > (limit := self._settings.size_limit):
            raise ResultNotStored(
                f"{what} takes {len(body)} bytes, but the KubeMQ options max_result_size and "
                f"max_send_size allow {limit}"
            )
        return body

    def _persist(self, call: Callable[[], T]) -> T:
        """Make a call until it gets through, within the retry policy."""

        def pause(error: Exception, intervals: Iterator[float], retries: int) -> float:
            if not self.exception_safe_to_retry(error):
                raise error
            logger.warning("Trying again to write to the result backend: %s", error)
            return next(intervals)

        outcome: T = retry_over_time(call, ConnectionFailed, errback=pause, **self.retry_policy)
        return outcome

    def _read_lifetime(self, setting: str, value: object) -> float:
        try:
            lifetime = 0.0 if value is None else values.seconds(value)
        except ValueError as expected:
            raise ConfigurationError(f"{setting} must be {expected}, not {value!r}") from None
        retention = self._settings.server_retention
        if not 0 < lifetime <= retention:
            wish = f"{lifetime:g} s" if lifetime else "ever"
            warn_once(
                f"{setting} asks to keep results for {wish}, but KubeMQ deletes them after "
                f"{retention:g} s. If your server keeps them longer, set the option "
                "server_retention."
            )
        return lifetime
