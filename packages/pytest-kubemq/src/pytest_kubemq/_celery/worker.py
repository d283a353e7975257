"""Starting and stopping a worker on a thread of the test's process.

Celery's own `start_worker` takes a second to stop one. It also builds it on the caller's thread,
where Django's fix-up closes the test's database connection.
"""

import contextlib
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from celery import signals
from celery.bootsteps import RUN
from celery.contrib.testing import worker as testing
from celery.exceptions import WorkerTerminate
from celery.result import allow_join_result
from celery.utils.nodenames import anon_nodename
from celery.worker import state
from kombu.asynchronous import set_event_loop

from .._real_time import monotonic
from .app import running, transport_option
from .controller import Worker
from .hooks import connected
from .pacing import expiring_by
from .routes import known_queues
from .timeline import Timeline

_DEAD_LETTERS = "kombu.dead-letters"
_SHUTDOWN_TIMEOUT = 60.0
_RECHECK_SECONDS = 0.02
_USUAL_OPTIONS = {
    "pool": "solo",
    "concurrency": 1,
    "without_heartbeat": True,
    "without_mingle": True,
    "without_gossip": True,
}


@contextlib.contextmanager
def running_worker(app: Any, *, follows_tasks: bool = False, **options: Any) -> Iterator[Any]:
    """A worker for `app`. The `options` are those of Celery's `start_worker`.

    With `follows_tasks`, it serves every queue that the app routes or sends to.
    """
    with contextlib.ExitStack() as stack:
        # A test may have replaced the app's fixture with one of its own.
        timeline = running.get(app) or stack.enter_context(Timeline().listening())
        stack.enter_context(expiring_by(timeline, app))
        # A worker forbids get() in the whole process.
        stack.enter_context(allow_join_result())
        # This sets the root logger's level for good, so give it the one that is there.
        options = {"loglevel": logging.getLogger().level, "logfile": None, **options}
        testing.setup_app_for_worker(app, options["loglevel"], options["logfile"])
        testing.test_worker_starting.send(sender=app)
        # Dead letters would run again.
        unserved = {transport_option(app, "dead_letter_queue") or _DEAD_LETTERS}
        if follows_tasks:
            options["queues"] = [name for name in known_queues(app) if name not in unserved]
        worker = stack.enter_context(_thread(app, timeline, **options))
        stack.enter_context(allow_join_result())
        if follows_tasks:
            worker._served |= unserved
            stack.enter_context(connected(signals.before_task_publish, worker._serve))
        timeline.workers.append(worker._catch_up)
        stack.callback(timeline.workers.remove, worker._catch_up)
        yield worker


@contextlib.contextmanager
def _thread(
    app: Any,
    timeline: Timeline,
    *,
    WorkController: type | None = None,
    shutdown_timeout: float = _SHUTDOWN_TIMEOUT,
    perform_ping_check: object = None,  # The worker is ready, and a ping would show in `tasks`.
    ping_task_timeout: object = None,
    **options: Any,
) -> Iterator[Worker]:
    ready: Future[Worker] = Future()
    make: Any = Worker
    if WorkController and not issubclass(Worker, WorkController):
        make = type(WorkController.__name__, (Worker, WorkController), {})

    def run() -> None:
        def on_ready(consumer: Any) -> None:
            worker.on_consumer_ready(consumer)
            if not ready.done():
                ready.set_result(worker)

        failure: BaseException = RuntimeError(
            "the Celery worker stopped before it was ready; its log says why"
        )
        try:
            app.set_current()
            set_event_loop(None)  # Kombu would reuse the last worker's, with its timer.
            chosen = {**_USUAL_OPTIONS, "hostname": anon_nodename(), **options}
            worker = make(timeline, app=app, ready_callback=on_ready, **chosen)
            worker.start()
        except BaseException as error:  # noqa: BLE001 - it is raised on the test's thread
            failure = error
        if not ready.done():
            ready.set_exception(failure)

    thread = threading.Thread(target=run, name="pytest-kubemq-worker", daemon=True)
    thread.start()
    worker = ready.result()
    try:
        yield worker
    finally:
        _stop(worker, thread, shutdown_timeout)
        testing.test_worker_stopped.send(sender=app, worker=worker)
        if thread.is_alive():
            raise RuntimeError(f"a task was still running {shutdown_timeout:g} s after the test")


def _stop(worker: Worker, thread: threading.Thread, timeout: float) -> None:
    """Celery's flag stops every worker of the process, a session's too, so it is the last resort.

    It is needed for a worker that has lost its broker, whose loop is not running.
    """

    def terminate() -> None:
        raise WorkerTerminate(0)

    deadline = monotonic() + timeout
    worker.consumer.call_soon(terminate)
    try:
        while thread.is_alive() and monotonic() < deadline:
            is_connected = getattr(worker.consumer.connection, "connected", False)
            if worker.blueprint.state == RUN and not is_connected:
                state.should_terminate = 0
            thread.join(_RECHECK_SECONDS)
    finally:
        state.should_terminate = None
