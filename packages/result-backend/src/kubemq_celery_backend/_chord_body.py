"""Sending a complete chord's body, or failing it. `request` is that of the last member."""

import logging
from typing import Any

from celery import maybe_signature, states
from celery.exceptions import ChordError
from celery.result import allow_join_result

from ._chords import Header
from ._format.states import decode_group

logger = logging.getLogger(__package__)


def send(backend: Any, request: Any, header: Header) -> None:
    stage = "Join"
    try:
        results = _results(backend, header)
        stage = "Callback"
        maybe_signature(request.chord, app=backend.app).delay(results)
    except ChordError as error:
        fail(backend, request, error)
    except Exception as error:  # noqa: BLE001 - the body's waiters must hear of any failure
        fail(backend, request, _chord_error(f"{stage} error: {error!r}", error))


def fail(backend: Any, request: Any, error: ChordError) -> None:
    try:
        raise error
    except ChordError:  # Celery takes the traceback from the exception being handled.
        logger.exception("Chord %r raised: %r", request.group, error)
        backend.chord_error_from_stack(maybe_signature(request.chord, app=backend.app), error)


def _results(backend: Any, header: Header) -> list[Any]:
    if header.structure:
        group = decode_group(backend, header.structure)
        with allow_join_result():
            return list(group.join_native(timeout=backend.app.conf.result_chord_join_timeout))
    results = []
    for task_id, payload in header.parts:
        state, result = backend.decode(payload)
        if state in states.PROPAGATE_STATES:
            cause = backend.exception_to_python(result)
            raise _chord_error(f"Dependency {task_id} raised {cause!r}", cause)
        results.append(result)
    return results


def _chord_error(message: str, cause: object) -> ChordError:
    error = ChordError(message)
    if isinstance(cause, Exception):
        error.__cause__ = cause
    return error
