"""States and saved groups, which are stored in the encoding of Celery's `backend`."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

from celery.result import result_from_tuple
from kombu.exceptions import DecodeError


def decode_state(backend: Any, body: bytes) -> dict[str, Any]:
    with _decoding("a task's state"):
        meta: dict[str, Any] = backend.decode_result(body)
        # A state may be None, or a number. It only has to be looked up in Celery's sets.
        if not isinstance(meta["status"], Hashable) or "result" not in meta:
            raise ValueError("it lacks a status or a result")
        # Celery does this later, where a failure would strike whoever is waiting.
        for child in meta.get("children") or ():
            result_from_tuple(child, backend.app)
    return meta


def decode_group(backend: Any, body: bytes) -> Any:
    with _decoding("a group"):
        return result_from_tuple(backend.decode(body)["result"], backend.app)


@contextlib.contextmanager
def _decoding(what: str) -> Iterator[None]:
    """Report a value of the wrong shape as Kombu reports one in the wrong encoding."""
    try:
        yield
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DecodeError(f"What is stored is not {what}: {error!r}") from error
