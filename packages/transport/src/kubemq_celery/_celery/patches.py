"""Every change that we make to Celery and Flower. The manual lists them; each has a test."""

import contextlib
import functools
import logging
import math
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from billiard.einfo import ExceptionWithTraceback
from celery import platforms, signals
from celery.exceptions import TaskPredicate, Terminated, TimeLimitExceeded, WorkerLostError
from celery.utils.saferepr import saferepr
from celery.utils.serialization import get_pickled_exception

from .._model import envelope as env

logger = logging.getLogger(__name__)

_POLLERS = ("anon_inode:[eventpoll]", "anon_inode:[eventfd]")
#: A connection that lasts less than this has failed at once.
_BRIEF = 5.0
#: Celery's own pauses for a broker that cannot be reached.
_PAUSE_STEP, _LONGEST_PAUSE = 2, 32
#: How often a task is delivered that raises before it reaches the pool.
_TRIES = 3
_LONGEST_ERROR = 1024


def keep_grpc_files_in_children() -> None:
    """Embedded beat and daemons close every file after they fork.

    By then gRPC has opened new pollers for the child, without which no call ever completes.
    """
    close_open_fds = platforms.close_open_fds

    def close_all_but_pollers(keep: Any = None) -> None:
        pollers = []
        for link in Path("/proc/self/fd").glob("*") if "grpc" in sys.modules else ():
            with contextlib.suppress(OSError):  # One is the listing's own.
                if os.readlink(link) in _POLLERS:
                    pollers.append(int(link.name))
        close_open_fds([*(keep or ()), *pollers])

    platforms.close_open_fds = close_all_but_pollers


def show_queues_in_flower() -> None:
    """Flower picks how to ask a broker for its queues from a fixed list of URL schemes."""
    from flower.utils.broker import Broker

    choose = Broker.__new__

    def choose_ours_too(cls: type, url: str, *args: Any, **kwargs: Any) -> Any:
        if not url.startswith("kubemq"):
            return choose(cls, url, *args, **kwargs)
        from .flower import FlowerBroker

        return FlowerBroker(url, kwargs.get("broker_options"), kwargs.get("broker_use_ssl"))

    Broker.__new__ = choose_ours_too


def migrate_into_the_namespace() -> None:
    """``celery migrate`` connects with its two URLs alone, with none of the app's options."""
    from .._model.settings import default_namespaces
    from .migrate import default_namespace

    default_namespaces.append(default_namespace)


def allow_mingle_and_gossip() -> None:
    """Celery enables these by a list of transports' names."""
    from celery.worker.consumer import Gossip, Mingle

    Mingle.compatible_transports.add("kubemq")
    Gossip.compatible_transports.add("kubemq")


def describe_tasks_in_headers() -> None:
    """The transport never opens a pickle, but needs the ETA that the first protocol has in one.

    A retry also gets the error that led to it, for `celery kubemq scheduled list`.
    """
    signals.before_task_publish.connect(_describe, weak=False, dispatch_uid=__name__)


def _describe(body: Any, headers: dict[str, Any], **_: Any) -> None:
    task = headers if "task" in headers else body
    if task is body:
        headers[env.TASK_HEADER] = env.task_header(body)
    if task.get("retries") and (error := sys.exc_info()[1]):
        headers[env.LAST_ERROR] = saferepr(error, _LONGEST_ERROR)


def reject_what_cannot_be_handled(consumer: Any) -> None:
    """Celery stops if a task has a shape that it does not expect, or if a `Request` raises.

    The message is then delivered again, and stops every worker in turn. The cause may pass, so we
    try a few times before we reject it. Celery also acks a body that it cannot decode.
    """
    from celery.worker import state

    create_task_handler, on_decode_error = consumer.create_task_handler, consumer.on_decode_error

    def create_guarded_handler() -> Any:
        handle = create_task_handler()

        def handle_or_reject(message: Any) -> None:
            try:
                handle(message)
            except consumer.connection_errors:
                raise
            except Exception:
                logger.exception("Could not take in a task, with headers %.500r", message.headers)
                if not (message.acknowledged or message.channel._retry(message, _TRIES)):
                    message.reject_log_error(logger, consumer.connection_errors)

        return handle_or_reject

    def reject_undecodable(message: Any, error: Exception) -> None:
        message.ack = message.reject
        on_decode_error(message, error)

    def start_or_reject(request: Any) -> None:
        try:
            start(request)  # If the pool was full, this is long after `handle` has returned.
        except consumer.connection_errors:
            raise
        except Exception:
            logger.exception("Rejecting the task %.100r, which could not be started", request.id)
            request.reject(requeue=False)
            state.task_ready(request)
            consumer.controller._quick_release()

    start, consumer.controller._process_task = consumer.controller._process_task, start_or_reject
    consumer.create_task_handler = create_guarded_handler
    consumer.on_decode_error = reject_undecodable


@functools.cache
def keep_failed_tasks() -> None:
    """Celery tells no broker that a task has failed for good, and may have acked it long before."""
    from celery.worker.request import Request

    on_failure = Request.on_failure

    def keep_and_go_on(request: Any, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        error = exc_info.exception
        error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        task, keep = request.task, getattr(request.message.channel, "_keep_failed", None)
        is_final = not isinstance(error, TaskPredicate | Terminated | MemoryError)
        is_requeued = task.acks_late and (
            (isinstance(error, WorkerLostError) and task.reject_on_worker_lost)
            or (isinstance(error, TimeLimitExceeded) and not task.acks_on_failure_or_timeout)
        )
        if keep and is_final and not (is_requeued or request._already_revoked):
            details = saferepr(get_pickled_exception(error), _LONGEST_ERROR), exc_info.traceback
            keep(request.message, *details, request.request_dict.get("retries", 0) + 1)
        return on_failure(request, exc_info, *args, **kwargs)

    Request.on_failure = keep_and_go_on


def back_off_when_refused(consumer: Any) -> None:
    """Celery pauses if it cannot connect, but not if the server then refuses the consumer.

    It also logs the same error each time, which is left out here.
    """
    from celery.worker import state
    from celery.worker.consumer.consumer import logger as consumer_logger

    restart, report = consumer.blueprint.restart, consumer.on_connection_error_after_connected
    restarted_at, brief_in_a_row, last_cause = -math.inf, 0, ""

    def is_not_a_warning(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING

    def report_if_new(error: Exception) -> None:
        nonlocal last_cause
        cause = str(error).rpartition(": ")[2]  # What comes before may name a new channel.
        if cause == last_cause and time.monotonic() - restarted_at < _BRIEF:
            consumer_logger.addFilter(is_not_a_warning)
        last_cause = cause
        try:
            report(error)
        finally:
            consumer_logger.removeFilter(is_not_a_warning)

    def restart_and_pause(*args: Any, **kwargs: Any) -> None:
        nonlocal restarted_at, brief_in_a_row
        brief_in_a_row = brief_in_a_row + 1 if time.monotonic() - restarted_at < _BRIEF else 0
        restart(*args, **kwargs)
        if brief_in_a_row == 1:
            logger.error("The connection keeps failing at once, so tries are spaced out from now.")
        until = time.monotonic() + min(brief_in_a_row * _PAUSE_STEP, _LONGEST_PAUSE)
        while time.monotonic() < until:
            state.maybe_shutdown()
            time.sleep(0.1)
        restarted_at = time.monotonic()

    consumer.blueprint.restart = restart_and_pause
    consumer.on_connection_error_after_connected = report_if_new


def ignore_malformed_gossip(consumer: Any) -> None:
    """Celery also stops on a worker's event that lacks a field."""
    if not (gossip := getattr(consumer, "gossip", None)):
        return
    on_message = gossip.on_message

    def on_message_or_ignore(prepare: Any, message: Any) -> None:
        try:
            on_message(prepare, message)
        except consumer.connection_errors:
            raise
        except Exception as error:  # noqa: BLE001 - anyone can publish an event
            logger.warning("Ignoring a malformed event: %r", error)

    gossip.on_message = on_message_or_ignore


def wake_on_call_soon(consumer: Any) -> None:
    """Wake the consumer's loop when another thread or greenlet hands it work.

    Celery lets that wait for up to two seconds, and before 5.7 it includes acks.
    """
    call_soon = consumer.call_soon
    loop_thread = threading.get_ident()

    def call_soon_and_wake(*args: Any, **kwargs: Any) -> Any:
        pending = call_soon(*args, **kwargs)
        if threading.get_ident() != loop_thread and (connection := consumer.connection):
            connection.transport._interrupt()
        return pending

    consumer.call_soon = call_soon_and_wake


def ack_before_shutdown(consumer: Any) -> None:
    """Celery 5.4 drops the acks that a green pool makes during a warm shutdown."""
    shutdown = consumer.shutdown

    def ack_and_shut_down() -> None:
        consumer.perform_pending_operations()
        shutdown()

    consumer.shutdown = ack_and_shut_down


def keep_started_jobs_at_shutdown(consumer: Any) -> None:
    """Let a task that has just been written to a prefork child be acked in a warm shutdown.

    Recent Celery forgets such a job if the child has not yet reported taking it. The child runs
    it all the same, no ack follows, and the next worker runs it again.
    """
    on_close = consumer.blueprint.on_close

    def close_keeping_jobs() -> None:
        jobs = getattr(getattr(consumer.pool, "_pool", None), "_cache", {})
        written = {key: job for key, job in jobs.items() if getattr(job, "_write_to", None)}
        on_close()
        jobs.update(written)

    consumer.blueprint.on_close = close_keeping_jobs
