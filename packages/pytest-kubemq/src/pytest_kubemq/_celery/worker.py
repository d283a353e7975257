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
from celery.contrib.testing import worker as testing
from celery.result import allow_join_result
from celery.utils.nodenames import anon_nodename
from celery.worker import state
from kombu.asynchronous import set_event_loop

from .app import running, transport_option
from .controller import Worker
from .hooks import connected
from .pacing import expiring_by
from .routes import known_queues
from .timeline import Timeline

_SHUTDOWN_TIMEOUT = 60.0


@contextlib.contextmanager
def running_worker(app: Any) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        # A test may have replaced the app's fixture with one of its own.
        timeline, is_own = running.get(app) or (stack.enter_context(Timeline().listening()), False)
        stack.enter_context(expiring_by(timeline, app))
        # A worker forbids get() in the whole process.
        stack.enter_context(allow_join_result())
        # This sets the root logger's level for good, so give it the one that is there.
        testing.setup_app_for_worker(app, logging.getLogger().level, None)
        testing.test_worker_starting.send(sender=app)
        if timeline.fake:
            timeline.fake._expect_worker(transport_option(app, "namespace").lower())
        # Dead letters would run again.
        unserved = {transport_option(app, "dead_letter_queue")}
        queues = [name for name in known_queues(app) if name not in unserved] if is_own else None
        worker = stack.enter_context(_thread(app, timeline, queues))
        stack.enter_context(allow_join_result())
        if is_own:
            worker._served |= unserved
            stack.enter_context(connected(signals.before_task_publish, worker._serve))
        timeline.workers.append(worker._catch_up)
        stack.callback(timeline.workers.remove, worker._catch_up)
        yield worker


@contextlib.contextmanager
def _thread(app: Any, timeline: Timeline, queues: list[str] | None) -> Iterator[Worker]:
    ready: Future[Worker] = Future()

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
            worker = Worker(
                timeline,
                app=app,
                hostname=anon_nodename(),
                queues=queues,
                pool="solo",
                concurrency=1,
                loglevel=logging.getLogger().level,
                ready_callback=on_ready,
                without_heartbeat=True,
                without_mingle=True,
                without_gossip=True,
            )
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
        state.should_terminate = 0
        worker.consumer.call_soon(lambda: None)  # Its loop looks at that only when woken.
        thread.join(_SHUTDOWN_TIMEOUT)
        state.should_terminate = None
        testing.test_worker_stopped.send(sender=app, worker=worker)
        if thread.is_alive():
            raise RuntimeError(f"a task was still running {_SHUTDOWN_TIMEOUT:g} s after the test")
