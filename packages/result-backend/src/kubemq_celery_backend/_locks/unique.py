"""Tasks that are not sent again while one with the same arguments is under way.

A producer sends under the key's lock, and records the task only once it is sent. So whoever finds a
record has a result that will come. A header tells the worker which record to end.
"""

import contextlib
import functools
import inspect
import logging
import math
import threading
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from celery import Task, current_app, signals, states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import Reject
from kombu.exceptions import OperationalError
from kombu.utils import json
from kombu.utils.functional import maybe_list

from kubemq_celery_common import ConfigurationError, ConnectionFailed, KubeMQError, values
from kubemq_celery_common.dropped import UNIQUE_HEADER
from kubemq_celery_common.threads import renewing
from kubemq_celery_common.timings import timings

from .._format import sendings
from .._format.entries import new_id
from .._format.tickets import LONGEST_LEASE
from .lock import Contender, Grant
from .store import Store, store_of

logger = logging.getLogger(__package__)

#: With any of these, something already waits for this very message, so it is always sent.
_AWAITED = ("task_id", "link", "chain", "chord", "group_id")
#: A running task that would not be delivered again loses its key after this many silent leases.
_SILENT_LEASES = 6
_HEADER_VERSION = "1"


class _Sending(NamedTuple):
    key: str
    token: str
    #: When `unique_for` ends, by the server's clock.
    until: float

    def as_header(self) -> str:
        return f"{_HEADER_VERSION} {self.key} {self.token} {self.until}"

    @classmethod
    def of(cls, headers: Mapping[str, Any] | None) -> "_Sending | None":
        with contextlib.suppress(ValueError):
            version, key, token, until = str((headers or {}).get(UNIQUE_HEADER)).split()
            return cls(key, token, float(until)) if version == _HEADER_VERSION else None
        return None


class UniqueTask(Task):  # type: ignore[misc]
    """While an equal task waits, runs or retries, `delay` sends nothing and returns its result."""

    #: The names of the arguments that make two calls equal. By default, all of them.
    unique_on: list[str] | tuple[str, ...] | str | None = None
    #: Seconds, or a timedelta, after which an equal task may be sent even if this has not ended.
    unique_for: Any = None

    def apply_async(
        self, args: Any = None, kwargs: Any = None, task_id: Any = None, *more: Any, **options: Any
    ) -> Any:
        options.update(zip(("producer", "link", "link_error", "shadow"), more, strict=False))
        options["task_id"] = task_id
        earlier = _Sending.of(options.get("headers")) if options.get("retries") else None
        if self.app.conf.task_always_eager or (options.get("retries") and not earlier):
            return super().apply_async(args, kwargs, **options)
        store = store_of(self.app)
        try:
            if earlier:
                result = self._send(store, earlier.key, earlier.until, args, kwargs, options)
                _free(self.app, earlier)
                return result
            key = store.key("unique", self._identity(args, kwargs))
            until = self._seconds() + store.now()
            if any(map(options.get, _AWAITED)):
                return self._send(store, key, until, args, kwargs, options)
            with contextlib.ExitStack() as held:
                if isinstance(found := self._find_or_lock(store, key, held), str):
                    return self.AsyncResult(found)
                return self._send(store, key, until, args, kwargs, options, found)
        except ConnectionFailed as error:
            raise OperationalError(str(error)) from error  # As for a broker that is down.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Free the key before the result is stored, so that whoever has that can send again."""
        request = self.request
        sending = _Sending.of(request.headers)
        if not sending or request.called_directly or hasattr(request, "_unique_seen"):
            return super().__call__(*args, **kwargs)
        request._unique_seen, outcome = True, None
        try:
            with contextlib.nullcontext() if self.acks_late else _alive(self.app, sending):
                return super().__call__(*args, **kwargs)
        except BaseException as error:
            outcome = error
            raise
        finally:
            _free_unless_requeued(self, sending, outcome)

    def _find_or_lock(self, store: Store, key: str, held: contextlib.ExitStack) -> str | Grant:
        """Return the ID of a task that was under way during this call, or else the key's lock."""
        over: set[str] | None = None
        contender, gate = Contender(store, key), store.gates.setdefault(key, threading.Semaphore())
        is_through = False

        def find() -> str | None:
            nonlocal over
            for entries, back_to in store.read_back(key):
                if sendings.last_alone(entries) > back_to + LONGEST_LEASE:
                    break
            tasks = sendings.unexpired(entries, store.now())
            if over is None:
                ended = sendings.ended(entries)
                over = ended | {k for k in tasks.keys() - ended if self._is_over(store, tasks[k])}
            return next((task_id for token, task_id in tasks.items() if token not in over), None)

        def attempt() -> str | Grant | None:
            nonlocal is_through
            if task_id := find():
                return task_id
            if not is_through:
                is_through = (is_first := gate.acquire(blocking=False)) or gate.acquire(timeout=1)
                if is_through:
                    held.callback(gate.release)
                    held.callback(contender.close)
                if not is_first:
                    return None
            # Whoever had the lock before may have sent the task since we last looked.
            return (grant := contender.look()) and (find() or grant)

        timeout = store.settings.connection_timeout + timings.lock
        if not (found := contender.wait(attempt, timeout)):
            raise ConnectionFailed(
                f"Another process has been sending {self.name} for {timeout:g} s"
            )
        return found

    def _is_over(self, store: Store, task_id: str) -> bool:
        """Tell whether a task has been revoked, or has a result although its key was not freed."""
        if store.read(store.key("revoked", task_id), -math.inf):
            return True
        if isinstance(self.backend, DisabledBackend | RPCBackend):
            return False
        return self.backend.get_task_meta(task_id, cache=False)["status"] in states.READY_STATES

    def _send(
        self,
        store: Store,
        key: str,
        until: float,
        args: Any,
        kwargs: Any,
        options: dict[str, Any],
        grant: Grant | None = None,
    ) -> Any:
        sending = _Sending(key, new_id(), until)
        given = options.get("headers", self._get_exec_options().get("headers"))
        options["headers"] = {**(given or {}), UNIQUE_HEADER: sending.as_header()}
        left = min(until - store.now(), store.settings.server_retention)
        result = super().apply_async(args, kwargs, **options)
        if left > 0:
            alone = bool(grant and grant.held)
            record = sendings.record(key, sending.token, str(result.id), left, alone=alone)
            store.insist(record, f"Task {result.id!r} is sent, but an equal one may be sent too")
        return result

    def _identity(self, args: Any, kwargs: Any) -> str:
        bound = inspect.signature(self.run).bind(*(args or ()), **(kwargs or {}))
        bound.apply_defaults()
        parameters, given = bound.signature.parameters, dict(bound.arguments)
        if self.unique_on is not None:
            names = [self.unique_on] if isinstance(self.unique_on, str) else self.unique_on
            rest = [given[k] for k, each in parameters.items() if each.kind is each.VAR_KEYWORD]
            if not rest and (unknown := [each for each in names if each not in given]):
                raise ConfigurationError(
                    f"unique_on names {unknown}, which {self.name} does not take"
                )
            given = {**(rest[0] if rest else {}), **given}
            given = {each: given[each] for each in names if each in given}
        try:
            return str(json.dumps([self.name, _canonical(given)]))
        except TypeError as error:
            raise TypeError(
                f"{self.name} cannot compare its arguments: {error}. Name others in unique_on."
            ) from None

    def _seconds(self) -> float:
        try:
            return math.inf if self.unique_for is None else values.positive_seconds(self.unique_for)
        except ValueError as expected:
            raise ConfigurationError(
                f"unique_for of {self.name} must be {expected}, not {self.unique_for!r}"
            ) from None


def _canonical(value: Any) -> Any:
    """Return a form whose JSON does not depend on the order of keys or of a set's members."""
    if hasattr(value, "model_dump"):
        value = value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return {"map": sorted(json.dumps(_canonical(each)) for each in value.items())}
    if isinstance(value, set | frozenset):
        return {"set": sorted(json.dumps(_canonical(each)) for each in value)}
    return list(map(_canonical, value)) if isinstance(value, list | tuple) else value


def _alive(app: Any, sending: _Sending) -> contextlib.AbstractContextManager[None]:
    """A task that was acked early is gone if its worker dies, and nobody would free its key."""
    store, lifetime = store_of(app), _SILENT_LEASES * timings.lock

    def renew() -> None:
        store.write(sendings.sign_of_life(sending.key, sending.token, lifetime))

    return renewing("unique key", renew, 0, timings.lock)


def _free(app: Any, sending: _Sending | None) -> None:
    if sending:
        end = sendings.end(sending.key, sending.token)
        store_of(app).insist(end, "A unique task's key stays taken, as it could not be freed")


def _free_unless_requeued(task: Any, sending: _Sending | None, outcome: object) -> None:
    """A retry has a sending of its own. If the process is being stopped, its parent decides."""
    is_exit = isinstance(outcome, BaseException) and not isinstance(outcome, Exception)
    if not (task.acks_late and (is_exit or (isinstance(outcome, Reject) and outcome.requeue))):
        _free(task.app, sending)


def free_dropped(headers: Mapping[str, Any]) -> None:
    """The transport calls this for a task that it deletes or dead-letters."""
    _free(current_app, _Sending.of(headers))


#: The requests of a worker's main process, which alone learns that a pool's process was lost.
_requests: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def _on_received(request: Any, **_: Any) -> None:
    if isinstance(request.task, UniqueTask):
        _requests[request.id] = request


def _on_failure(sender: Any, task_id: str, **_: Any) -> None:
    if request := _requests.get(task_id):
        _free(sender.app, _Sending.of(request._context.headers))


def _on_revoked(sender: Any, request: Any, **_: Any) -> None:
    if isinstance(sender, UniqueTask):
        _free(sender.app, _Sending.of(request.headers))


def _on_postrun(task: Any, retval: Any, **_: Any) -> None:
    """`before_start` may have raised, or a subclass's `__call__` may have left ours out."""
    if isinstance(task, UniqueTask) and not hasattr(task.request, "_unique_seen"):
        _free_unless_requeued(task, _Sending.of(task.request.headers), retval)


@functools.cache
def _note_revocations() -> None:
    """A task that is revoked while it waits may reach no worker for hours, and no signal tells."""
    from celery.worker.control import Panel

    revoke = Panel.data["revoke"]

    def revoke_and_note(state: Any, task_id: Any, *args: Any, **kwargs: Any) -> Any:
        reply = revoke(state, task_id, *args, **kwargs)
        if any(isinstance(each, UniqueTask) for each in state.app.tasks.values()):
            try:
                store = store_of(state.app)
                for each in maybe_list(task_id) or ():
                    store.write(sendings.end(store.key("revoked", str(each)), ""))
            except KubeMQError as error:
                logger.error("A revoked task keeps its unique key until it is delivered: %s", error)
        return reply

    Panel.data["revoke"] = revoke_and_note


signals.worker_init.connect(lambda **_: _note_revocations(), weak=False)
signals.task_received.connect(_on_received)
signals.task_failure.connect(_on_failure)
signals.task_revoked.connect(_on_revoked)
signals.task_postrun.connect(_on_postrun)
