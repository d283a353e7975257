"""What was sent and what the worker did with it, to show beside a test that has failed."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from celery import signals
from celery.utils.saferepr import saferepr

from .._real_time import monotonic
from .hooks import connected

_LINES = 60
_WIDTH = 200


class Diary:
    """Any thread may write in it."""

    def __init__(self) -> None:
        #: Rises with each line, so it tells whether anything has happened.
        self.length = 0
        self._lines: deque[str] = deque(maxlen=_LINES)
        self._began = monotonic()

    def write(self, line: str) -> None:
        self.length += 1
        self._lines.append(f"{monotonic() - self._began:6.2f} s  {line[:_WIDTH]}")

    def text(self) -> str:
        lines = list(self._lines)
        if (earlier := self.length - len(lines)) > 0:
            lines.insert(0, f"after {earlier} earlier lines:")
        return "\n".join(lines) or "No task was sent."

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        receivers: list[tuple[Any, Callable[..., None]]] = [
            (signals.after_task_publish, self._sent),
            (signals.task_prerun, functools.partial(self._ran, "started", None)),
            (signals.task_success, functools.partial(self._ran, "returned", "result")),
            (signals.task_failure, functools.partial(self._ran, "raised", "exception")),
            (signals.task_retry, functools.partial(self._ran, "will retry:", "reason")),
            (signals.task_postrun, self._ended),
            (signals.task_revoked, self._revoked),
            (signals.task_unknown, self._unknown),
            (signals.task_rejected, self._rejected),
        ]
        with contextlib.ExitStack() as stack:
            for signal, receiver in receivers:
                stack.enter_context(connected(signal, receiver))
            yield

    def _note(self, name: str, task_id: object, what: str) -> None:
        self.write(f"{name}[{str(task_id)[:8]}] {what}")

    def _sent(self, sender: str, headers: Any, body: Any, routing_key: str, **_: Any) -> None:
        task = headers if "task" in headers else body
        details = [f"{key} {task[key]}" for key in ("eta", "expires") if task.get(key)]
        arguments = [task.get(f"{key}repr") or repr(task.get(key)) for key in ("args", "kwargs")]
        sent = ", ".join([f"sent to {routing_key}", *details])
        self._note(sender, task["id"], f"{sent}: {' '.join(arguments)}")

    def _ran(self, what: str, detail: str | None, /, sender: Any, **fields: Any) -> None:
        shown = f"{what} {saferepr(fields[detail], _WIDTH)}" if detail else what
        self._note(sender.name, sender.request.id, shown)

    def _ended(self, sender: Any, task_id: str, state: str | None, **_: Any) -> None:
        if state not in ("SUCCESS", "FAILURE", "RETRY"):
            self._note(sender.name, task_id, f"ended as {state}")

    def _revoked(self, sender: Any, request: Any, expired: bool, **_: Any) -> None:
        self._note(sender.name, request.id, "expired" if expired else "was revoked")

    def _unknown(self, name: str, id: str, **_: Any) -> None:
        self._note(name, id, "is not registered with the worker")

    def _rejected(self, exc: Exception | None, **_: Any) -> None:
        self.write(f"the worker rejected a message: {exc!r}")
