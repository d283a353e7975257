"""The filters of `tasks` and `dead_tasks`."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from .._settings import checked, text, whole_number
from .records import Task


def _name(value: object) -> str:
    """Read a task's or a queue's name, from the thing itself if need be."""
    if not isinstance(name := getattr(value, "name", value), str):
        raise ValueError("a name, or something that has one")
    return text(name)


def _arguments(value: object) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError("a list or a tuple")
    return tuple(value)


def _mapping(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("a dictionary")
    return dict(value)


def _date(value: object) -> datetime:
    if not (isinstance(value, datetime) and value.tzinfo):
        raise ValueError("a datetime with a time zone")
    return value


_READERS: dict[str, Callable[[object], Any]] = {
    "id": text,
    "name": _name,
    "args": _arguments,
    "kwargs": _mapping,
    "eta": _date,
    "queue": _name,
    "priority": whole_number(0),
    "expires": _date,
    "retries": whole_number(0),
    "headers": _mapping,
    "reason": lambda value: text(value).lower(),
}


def selected(tasks: list[Task], **filters: object) -> list[Task]:
    """The tasks whose fields have these values. A dictionary may have further entries."""
    for field, given in filters.items():
        if field not in _READERS:
            raise TypeError(f"tasks have no field {field!r}; try {', '.join(_READERS)}")
        if field != "name" or given is not None:
            unset = given is None and field in ("eta", "expires", "reason")
            wanted = None if unset else checked(field, given, _READERS[field])
            tasks = [task for task in tasks if _matches(getattr(task, field), wanted)]
    return tasks


def _matches(value: Any, wanted: Any) -> bool:
    return bool(wanted.items() <= value.items() if isinstance(wanted, dict) else value == wanted)
