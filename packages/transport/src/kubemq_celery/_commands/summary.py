"""What a person would want to know of a stored task."""

import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime, timezone
from functools import cached_property
from typing import Any

from celery import states
from celery.backends.base import BaseKeyValueStoreBackend
from celery.utils.saferepr import saferepr
from kombu.exceptions import EncodeError
from kombu.utils.json import dumps

from kubemq_celery_common.messages import Message

from .._model import envelope as env
from .connecting import has_stored_results
from .output import warn

#: As in Celery's own headers.
_LONGEST = 1024
#: The backend is asked for this many states at a time.
_STATES = 500


class Task:
    """A stored message. None stands for what it does not tell, or tells in a type not accepted."""

    def __init__(self, message: Message, queue: str | None, accept: Collection[object]) -> None:
        self.message, self.accept = message, accept
        #: For a dead letter, where it came from. For an unroutable one that is its exchange.
        self.queue = queue or message.tags.get(env.DEAD_FROM)

    @cached_property
    def envelope(self) -> env.Envelope | None:
        return env.load(self.message.body)

    @cached_property
    def fields(self) -> Mapping[str, Any]:
        return env.task_of(self.envelope, self.accept) if self.envelope else {}

    @cached_property
    def body(self) -> tuple[Any, Any, Mapping[str, Any]] | None:
        """Its args, its kwargs, and its place in a chain or a chord."""
        match self.envelope and env.payload(self.envelope, self.accept):
            case [args, kwargs, dict() as embedded]:
                return args, kwargs, embedded
            case dict() as task if "task" in task:
                return task.get("args", []), task.get("kwargs", {}), task
        return None

    @property
    def id(self) -> str | None:
        return self._text("id")

    @property
    def name(self) -> str | None:
        return self._text("task")

    @property
    def reason(self) -> str | None:
        return self.message.tags.get(env.DEAD_REASON)

    def row(self, shelf: str) -> dict[str, Any]:
        row: dict[str, Any] = {"id": self.id, "task": self.name, "queue": self.queue}
        headers = self.envelope["headers"] if self.envelope else {}
        retries = self.fields.get("retries")
        attempt = retries + 1 if type(retries) is int else None
        if shelf == "waiting":
            row["sent"] = _time(env.waiting_since(self.message))
        elif shelf == "scheduled":
            row.update(eta=_time(env.number(self.message, env.DUE)), attempt=attempt)
        else:
            row.update(reason=self.reason, time=_time(env.number(self.message, env.DEAD_AT)))
            row["attempts"] = attempt
        row.update(args=self._shown("args"), kwargs=self._shown("kwargs"))
        match shelf, headers.get("x-death"):
            case "dead", [{"error": str() as error, "traceback": str() as traceback}]:
                row.update(error=error, traceback=traceback)
            case "dead", _:
                row.update(error=None, traceback=None)
            case "scheduled", _:
                row["error"] = str(headers[env.LAST_ERROR]) if env.LAST_ERROR in headers else None
        return row | {"arguments": self._arguments()}

    def _text(self, key: str) -> str | None:
        return None if self.fields.get(key) is None else str(self.fields[key])

    def _shown(self, key: str) -> str | None:
        # The header is what the sender chose to show, and may hide a secret.
        whole = saferepr(self.fields[key], _LONGEST) if key in self.fields else None
        return self._text(f"{key}repr") or whole

    def _arguments(self) -> Any:
        """Return them in Kombu's JSON, which marks dates and bytes so that they come back whole."""
        try:
            return json.loads(dumps(self.body[:2])) if self.body else None
        except (EncodeError, RecursionError, TypeError, ValueError):
            return None


def states_of(app: Any, ids: list[str]) -> dict[str, Mapping[str, Any]]:
    """Return what the result backend has for each of these tasks, in one call if it can."""
    if not (ids and has_stored_results(app)):
        return {}
    if not isinstance(backend := app.backend, BaseKeyValueStoreBackend):
        return {each: backend.get_task_meta(each) for each in ids}
    keys = list(map(backend.get_key_for_task, ids))
    values = backend.mget(keys)
    values = map(values.get, keys) if isinstance(values, Mapping) else values
    return {k: backend.decode_result(value) for k, value in zip(ids, values, strict=True) if value}


def with_errors(app: Any, rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Fill in the errors that the messages do not carry, from the result backend."""
    rest, asking = iter(rows), True
    while batch := list(itertools.islice(rest, _STATES)):
        lacking = [
            e for e in batch if e["id"] and e.get("error", "") is None and e.get("attempt") != 1
        ]
        try:
            found = states_of(app, [each["id"] for each in lacking]) if asking else {}
        except Exception as error:  # noqa: BLE001 - each backend has errors of its own
            warn(f"Errors are left out, as the result backend failed: {error!r}")
            found, asking = {}, False
        for row in lacking:
            if (state := found.get(row["id"], {})).get("status") in states.EXCEPTION_STATES:
                row["error"] = repr(state["result"])
                if "traceback" in row:
                    row["traceback"] = state.get("traceback")
        yield from batch


def _time(seconds: float) -> str | None:
    whole = int(min(max(seconds, 0), datetime(9999, 1, 1).timestamp()))
    return datetime.fromtimestamp(whole, timezone.utc).isoformat() if whole else None
