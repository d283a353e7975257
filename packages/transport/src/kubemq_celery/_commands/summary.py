"""What a person would want to know of a stored task."""

from datetime import datetime, timezone
from typing import NamedTuple

from celery.utils.saferepr import saferepr

from kubemq_celery_common.messages import Message

from .._model import envelope as env

#: As in Celery's own headers.
_LONGEST = 1024


class Summary(NamedTuple):
    """None stands for what the message does not tell."""

    id: str | None
    task: str | None
    args: str | None
    kwargs: str | None

    @classmethod
    def of(cls, message: Message) -> "Summary":
        envelope = env.load(message.body)
        task = env.task_of(envelope) if envelope else {}

        def text(key: str) -> str | None:
            return None if task.get(key) is None else str(task[key])

        def arguments(key: str) -> str | None:
            # The header is what the sender chose to show, and may hide a secret.
            return text(f"{key}repr") or (saferepr(task[key], _LONGEST) if key in task else None)

        return cls(text("id"), text("task"), arguments("args"), arguments("kwargs"))


def time_in(message: Message, tag: str) -> str | None:
    seconds = int(min(max(env.number(message, tag), 0), datetime(9999, 1, 1).timestamp()))
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat() if seconds else None
