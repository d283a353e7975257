"""Celery's result backend interface, on top of the store, notices and chords."""

import contextlib
import logging
import math
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from celery import maybe_signature, states
from celery.backends.base import BaseBackend
from celery.exceptions import ChordError
from celery.result import GroupResult, ResultSet, allow_join_result, result_from_tuple
from kombu.exceptions import DecodeError, EncodeError
from kombu.utils.encoding import bytes_to_str, ensure_bytes
from kombu.utils.functional import retry_over_time

from kubemq_celery_common import (
    AuthenticationFailed,
    ConfigurationError,
    ConnectionFailed,
    Refused,
    values,
)
from kubemq_celery_common.client import Client
from kubemq_celery_common.errors import warn_once
from kubemq_celery_common.signals import uninterrupted

from ._callbacks import Callbacks
from ._chord_log import Part, Tally
from ._chords import Chords
from ._entries import Entry, Kind
from ._listener import listener_for
from ._settings import BackendSettings
from ._store import Store
from ._sweeps import Sweeps, end_sweep
from ._waiting import Wait
from ._watchlist import Meta, Watchlist

logger = logging.getLogger(__package__)

T = TypeVar("T")

#: Seconds after which a write is not tried again, unless ``retry_policy`` says otherwise.
_RETRY_TIMEOUT = 120


class ResultNotStored(EncodeError):  # type: ignore[misc]
    """A state is too large, or was refused. Celery fails a task whose result it cannot encode."""


class KubeMQResultBackend(BaseBackend):  # type: ignore[misc]
    """Keeps results on a KubeMQ channel for each task, or with ``result_layout`` on shared ones.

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
        self._store = Store(Client(self._settings), self._settings)
        self._sweeps = Sweeps(self._store)
        self._chords = Chords(self._store, self._persist)
        self._callbacks = Callbacks(self)
        options = app.conf.result_backend_transport_options or {}
        self.retry_policy = {
            **BaseBackend.retry_policy,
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
            # It is the body of a chord that is waited for, not its members.
            self._store_meta(task_id, meta, urgent=not getattr(request, "chord", None))
        except ResultNotStored as error:
            if state not in states.EXCEPTION_STATES:
                raise
            # Celery has nothing left to try after a failure, so the task would stay PENDING.
            logger.error("%s", error)
            stand_in = self.prepare_exception(EncodeError(str(error)))
            self._store_meta(task_id, self._get_result_meta(stand_in, state, None, None))
        return result

    # A time limit that struck halfway would leave the next writer to wait for this one.
    @uninterrupted()
    def _store_meta(self, task_id: str, meta: Meta, *, urgent: bool = True) -> None:
        state, channel = meta["status"], self._settings.task_channel(task_id)
        # As on Celery's other backends, a success outlasts whatever a second delivery reports.
        kind = Kind.FINAL if state == states.SUCCESS else Kind.VALUE
        lifetime = self._failure_lifetime if state == states.FAILURE else self._lifetime
        what = f"The {state} state of task {task_id}"
        body = self._encode_within_limit({**meta, "task_id": bytes_to_str(task_id)}, what)
        try:
            entry = Entry(kind, body, lifetime)
            self._write(channel, entry, lasting=state in states.READY_STATES, urgent=urgent)
        except Refused as error:
            raise ResultNotStored(f"{what} was not stored. {error}") from error

    def _get_task_meta_for(self, task_id: str) -> Meta:
        body = self._read(self._settings.task_channel(task_id))
        return self._decode_state(body) if body else {"status": states.PENDING, "result": None}

    def task_result_exists(self, task_id: str) -> bool:
        return bool(self._read(self._settings.task_channel(task_id)))

    def _forget(self, task_id: str) -> None:
        self._erase(self._settings.task_channel(task_id))

    # Saved groups

    def _save_group(self, group_id: str, result: Any) -> Any:
        body = self._encode_within_limit({"result": result.as_tuple()}, f"The group {group_id}")
        entry = Entry(Kind.RESET, body, self._lifetime)
        self._write(self._settings.group_channel(group_id), entry, lasting=True)
        return result

    def _restore_group(self, group_id: str) -> Meta | None:
        body = self._read(self._settings.group_channel(group_id))
        return {"result": self._decode_group(body)} if body else None

    def _delete_group(self, group_id: str) -> None:
        self._erase(self._settings.group_channel(group_id))

    # Waiting

    @property
    def is_async(self) -> bool:
        return True

    def on_task_call(self, producer: Any, task_id: str) -> None:
        listener = listener_for(self._store.client, self._settings.notice_channel)
        listener.expect(self._settings.task_channel(task_id))

    def add_pending_result(self, result: Any, weak: bool = False) -> Any:
        self._sweeps.add_member(self._settings.task_channel(result.id), result)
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
        ids = {self._settings.task_channel(task_id): task_id for task_id in task_ids}
        watchlist = self._watchlist(
            ids, timeout=min(timeout, last_poll), on_message=on_message, ready_states=READY_STATES
        )
        for key, meta in Wait(self._store, watchlist, interval, on_interval):
            yield ids[key], meta
        if watchlist.pending and timeout <= last_poll:
            raise watchlist.timeout_error()

    def _watchlist(self, keys: Iterable[str], **options: Any) -> Watchlist:
        return Watchlist(keys, self._decode_state, recheck=self._settings.peek_timeout, **options)

    # Chords

    def apply_chord(self, header_result_args: Any, body: Any, **kwargs: Any) -> None:
        group_id, results = header_result_args
        chord = self._chords.begin(group_id)
        # Celery's lazy list for a generator is left unread, as its members are not yet sent.
        if type(results) not in (list, tuple):
            return
        if any(isinstance(each, GroupResult) for each in results):
            layout = {"result": self.app.GroupResult(group_id, results).as_tuple()}
            chord.set_layout(ensure_bytes(self.encode(layout)))
        elif results:
            chord.expect(len(results))

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        self._chords.set_size(group_id, chord_size)

    def add_to_chord(self, chord_id: str, result: Any) -> None:
        self._chords.find(chord_id).add_member()

    def on_chord_part_return(self, request: Any, state: str, result: Any, **kwargs: Any) -> None:
        if not (request.id and request.group):
            return
        what = f"The result of task {request.id}"
        try:
            payload = self._encode_within_limit([state, self.encode_result(result, state)], what)
        except ResultNotStored as error:
            failure = [states.FAILURE, self.prepare_exception(EncodeError(str(error)))]
            payload = ensure_bytes(self.encode(failure))
        self._chords.find(request.group).report(
            Part(str(request.id), request.group_index, payload),
            fire=partial(self._fire_chord, request),
            fail=partial(self._fail_chord, request),
        )

    def _fire_chord(self, request: Any, tally: Tally) -> None:
        stage = "Join"
        try:
            results = self._header_results(tally)
            stage = "Callback"
            maybe_signature(request.chord, app=self.app).delay(results)
        except ChordError as error:
            self._fail_chord(request, error)
        except Exception as error:  # noqa: BLE001 - the body's waiters must hear of any failure
            self._fail_chord(request, _chord_error(f"{stage} error: {error!r}", error))

    def _header_results(self, tally: Tally) -> list[Any]:
        if tally.layout:
            header = self._decode_group(tally.layout)
            with allow_join_result():
                return list(header.join_native(timeout=self.app.conf.result_chord_join_timeout))
        results = []
        for part in tally.parts:
            state, result = self.decode(part.payload)
            if state in states.PROPAGATE_STATES:
                cause = self.exception_to_python(result)
                raise _chord_error(f"Dependency {part.task_id} raised {cause!r}", cause)
            results.append(result)
        return results

    def _fail_chord(self, request: Any, error: ChordError) -> None:
        try:
            raise error
        except ChordError:  # Celery takes the traceback from the exception being handled.
            logger.exception("Chord %r raised: %r", request.group, error)
            self.chord_error_from_stack(maybe_signature(request.chord, app=self.app), error)

    # Storage

    def _read(self, key: str) -> bytes:
        return self._sweeps.read(key).body

    def _write(self, key: str, entry: Entry, *, lasting: bool, urgent: bool = True) -> None:
        end_sweep()
        self._persist(lambda: self._store.write(key, entry, lasting=lasting, urgent=urgent))

    def _erase(self, key: str) -> None:
        end_sweep()
        self._persist(lambda: self._store.erase(key))

    def _decode_state(self, body: bytes) -> Meta:
        with _decoding("a task's state"):
            meta: Meta = self.decode_result(body)
            if not isinstance(meta["status"], str) or "result" not in meta:
                raise ValueError("it lacks a status or a result")
            # Celery does this later, where a failure would strike whoever is waiting.
            for child in meta.get("children") or ():
                result_from_tuple(child, self.app)
        return meta

    def _decode_group(self, body: bytes) -> Any:
        with _decoding("a group"):
            return result_from_tuple(self.decode(body)["result"], self.app)

    def _encode_within_limit(self, value: object, what: str) -> bytes:
        body: bytes = ensure_bytes(self.encode(value))
        if len(body) > (limit := self._settings.size_limit):
            raise ResultNotStored(
                f"{what} takes {len(body)} bytes, but the KubeMQ options max_result_size and "
                f"max_send_size allow {limit}"
            )
        return body

    def _persist(self, write: Callable[[], T]) -> T:
        """Call `write` until it gets through, within the retry policy."""

        def pause(error: Exception, intervals: Iterator[float], retries: int) -> float:
            if not self.exception_safe_to_retry(error):
                raise error
            logger.warning("Trying again to write to the result backend: %s", error)
            return next(intervals)

        outcome: T = retry_over_time(write, ConnectionFailed, errback=pause, **self.retry_policy)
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


@contextlib.contextmanager
def _decoding(what: str) -> Iterator[None]:
    """Report a value of the wrong shape as Kombu reports one in the wrong encoding."""
    try:
        yield
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DecodeError(f"What is stored is not {what}: {error!r}") from error


def _chord_error(message: str, cause: object) -> ChordError:
    error = ChordError(message)
    if isinstance(cause, Exception):
        error.__cause__ = cause
    return error
