"""The checks of ``celery kubemq doctor``. None changes what a queue holds."""

import contextlib
import time
import warnings
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from kombu.utils.uuid import uuid

from kubemq_celery_common import (
    AuthenticationFailed,
    ConfigurationError,
    KubeMQError,
    KubeMQWarning,
    Refused,
)
from kubemq_celery_common.errors import warn_once
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reader import Stranding

from .._model.channels import queue_channel
from .._model.records import queue_record
from .._model.routing import QueueSpec
from .._store import counts
from .._store.queues import Queues
from .._store.readers import LOSS_REMEDY, Visitor, describe_loss, visit
from .connecting import app_queues, connect, has_stored_results, known_queues, other_namespaces

#: With this many, the server takes about a minute to start.
_MANY_CHANNELS = 3000
#: Ping gives the time in whole seconds.
_SKEW = 2.0
_PROBE = "kombu.probe.store"


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str = ""


def examine(app: Any, queues: list[str]) -> list[Finding]:
    findings: list[Finding] = []
    warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KubeMQWarning)
        try:
            server = connect(app)
            findings += _connection(server)
            findings += _settings(app, server)
            findings += _store(server)
            with visit(server) as visitor:
                names = queues or known_queues(app, server)
                fleet = counts.reports(visitor.claims.member)
                findings += _losses(visitor, queues or [each.name for each in app_queues(app)])
                findings += _stranding(server, names)
                findings += _workers(server, fleet)
                findings += _queues(visitor, names, fleet)
        except ConfigurationError as error:
            remedy = "Correct broker_url or broker_transport_options."
            findings.append(Finding("settings", "failed", str(error), remedy))
        except AuthenticationFailed as error:
            remedy = "Check auth_token, tls_ca_file, tls_cert_file and tls_key_file."
            findings.append(Finding("access", "failed", str(error), remedy))
        except Refused as error:
            remedy = "Raise that limit, and restart the server."
            findings.append(Finding("store", "failed", str(error), remedy))
        except KubeMQError as error:
            remedy = "Check that the server is up, and that the URL names its gRPC port."
            findings.append(Finding("connection", "failed", str(error), remedy))
        findings += _backend(app)
    return findings + [
        Finding("settings", "warning", str(each.message), "Remove or correct it.")
        for each in caught
        if each.category is KubeMQWarning and str(each.message) not in {e.detail for e in findings}
    ]


def _connection(server: Queues) -> Iterator[Finding]:
    settings, client = server.settings, server.client
    started = time.monotonic()
    info = client.ping()
    took = (time.monotonic() - started) * 1000
    yield Finding("connection", "ok", f"{settings.masked_url()} answers in {took:.1f} ms")
    limits = client.limits()  # Unlike Ping, this needs the token.

    if abs(skew := time.time() - client.now()) > _SKEW:
        detail = f"this machine's clock is {abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'}"
        yield Finding(
            "clock", "warning", f"{detail} the server's", "ETAs are off by that. Use NTP."
        )
    else:
        yield Finding("clock", "ok", "agrees with the server's")

    if settings.tls_enabled:
        client_side = ", and ours was sent" if settings.tls_cert_file else ""
        yield Finding("tls", "ok", f"the server's certificate is verified{client_side}")
    elif settings.has_token:
        yield Finding("tls", "warning", "the token travels in plain text", "Use kubemq+tls://.")
    else:
        yield Finding("tls", "ok", "not used")
    yield Finding("token", "ok", "accepted" if settings.has_token else "none is required")

    version = f"version {info.version}" if info.version else "no version given"
    if client.list_channels() is not None:
        yield Finding("server", "ok", f"{version}; it reports how many tasks wait")
    else:
        detail = f"{version}; it does not report how many tasks wait, so counts are left out"
        yield Finding("server", "warning", detail, "Allow this client to list channels.")
    yield Finding(
        "limits", "ok", f"delays up to {limits.delay} s, expirations up to {limits.expiration} s"
    )


def _settings(app: Any, server: Queues) -> Iterator[Finding]:
    settings, retention = server.settings, server.settings.server_retention
    keep_longer = "Raise STORE_MAX_RETENTION on the server, and set server_retention to match."
    if settings.message_expiration > retention:
        detail = f"message_expiration is longer than the server's retention ({retention:g} s)"
        yield Finding("settings", "warning", detail, keep_longer)
    expires = app.conf.result_expires
    expires = expires.total_seconds() if isinstance(expires, timedelta) else float(expires or 0)
    if "kubemq" in str(app.conf.result_backend).lower() and not 0 < expires <= retention:
        detail = f"result_expires is longer than the server's retention ({retention:g} s)"
        yield Finding("settings", "warning", detail, keep_longer)
    if server.client.limits().delay < 1:
        detail = "the server allows no delays, so countdowns keep workers busy moving them"
        yield Finding("settings", "warning", detail, "Raise QUEUE_MAX_DELAY_SECONDS on the server.")
    if app.conf.task_acks_late and not settings.max_receive_count:
        yield Finding(
            "settings",
            "warning",
            "with task_acks_late, a task that kills its worker is redelivered for ever",
            "Set max_receive_count.",
        )
    if app.conf.worker_pool == "eventlet":
        yield Finding("settings", "failed", "gRPC deadlocks under eventlet", "Use gevent.")


def _workers(server: Queues, fleet: list[counts.Report]) -> Iterator[Finding]:
    if not (workers := [each for each in fleet if each.acks]):
        busy = ", ".join(filter(None, map(_named_if_served, other_namespaces(server))))
        detail = f"none answers in {_namespace(server)}" + (busy and f", but some do in {busy}")
        yield Finding("workers", "warning", detail, "Start one, or correct the namespace.")
    elif len(retentions := {server.settings.server_retention, *(e.retention for e in workers)}) > 1:
        shown = ", ".join(f"{each:g} s" for each in sorted(retentions))
        detail = f"the workers and this app disagree on server_retention: {shown}"
        yield Finding("workers", "warning", detail, "Give every process the same.")
    else:
        yield Finding("workers", "ok", f"{len(workers)} connected")


def _namespace(server: Queues) -> str:
    name = server.settings.namespace
    return f"the namespace {name!r}" if name else "the default namespace"


def _named_if_served(server: Queues) -> str:
    with contextlib.suppress(KubeMQError), visit(server) as visitor:  # It may be closed to us.
        if any(each.acks for each in counts.reports(visitor.claims.member)):
            return _namespace(server)
    return ""


def _queues(visitor: Visitor, names: list[str], fleet: list[counts.Report]) -> Iterator[Finding]:
    unserved = [e for e in counts.count(visitor, names, fleet) if e.waiting and not e.consumers]
    unserved = [each for each in unserved if _has_tasks(visitor, each.queue)]
    for row in unserved:
        detail = f"{row.waiting} task(s) wait on {row.queue!r}, which no worker consumes"
        remedy = "Start a worker for it, or see `celery kubemq waiting move`."
        yield Finding("queues", "warning", detail, remedy)
    if not unserved:
        yield Finding("queues", "ok", "each that has tasks has a worker")
    name = visitor.server.settings.dead_letters
    if letters := counts.size(visitor.server, QueueSpec(name)):
        remedy = "See `celery kubemq dead-letters list`, and requeue or purge them."
        yield Finding("dead", "warning", f"{letters} dead letter(s) on {name!r}", remedy)


def _has_tasks(visitor: Visitor, queue: str) -> bool:
    """A dispatcher that was killed may have left pads, which a count takes for tasks."""
    with contextlib.suppress(Refused, Stranding), visitor.levels(QueueSpec(queue)) as readers:
        return any(reader.peek(1) for reader in readers)
    return True


def _backend(app: Any) -> Iterator[Finding]:
    try:
        if stored := has_stored_results(app):
            app.conf.result_backend_always_retry = app.backend.always_retry = False
            app.backend.get_task_meta(uuid())
            if check := getattr(app.backend, "_check_round_trip", None):
                check()
    except Exception as error:  # noqa: BLE001 - each backend has errors of its own
        remedy = "Check result_backend and its options, and that its server is up."
        yield Finding("backend", "failed", f"{type(error).__name__}: {error}", remedy)
    else:
        yield Finding("backend", "ok", "it answers" if stored else "none that stores results")


def _losses(visitor: Visitor, queues: list[str]) -> Iterator[Finding]:
    """Any reader finds a loss and puts it on record, so look only where nobody else does."""
    visitor.server.registry.put(*map(queue_record, queues))
    for queue in (each for each in queues if not visitor.claims.holder(queue_channel(each))):
        with contextlib.suppress(Stranding), visitor.levels(QueueSpec(queue)) as readers:
            for reader in readers:
                reader.peek(1)
    in_order = sorted(visitor.server.registry.all("loss").items(), key=lambda item: item[1])
    for loss in {each.subject: each for each, _ in in_order}.values():
        yield Finding("store", "warning", f"the server deleted {describe_loss(loss)}", LOSS_REMEDY)


def _store(server: Queues) -> Iterator[Finding]:
    client = server.client
    client.send(Message(_PROBE, b"probe"))
    client.take(_PROBE)
    server.registry.catch_up()
    yield Finding("store", "ok", "it stores a message, and the registry can be read")
    if (channels := client.list_channels()) is not None:
        detail = f"the server has {len(channels)}, which need {3 * len(channels)} open files"
        remedy = "At its limit it accepts no connection. Raise that, or use fewer channels."
        if len(channels) >= _MANY_CHANNELS:
            yield Finding("channels", "warning", detail, remedy)
        else:
            yield Finding("channels", "ok", detail)


def _stranding(server: Queues, queues: list[str]) -> Iterator[Finding]:
    # Not a failure: restarting a worker, as a failed probe would, frees nothing.
    remedy = (
        "Workers work around it. To end it, stop any other client that holds messages of this "
        "queue. If there is none, the server restored a dead reader after a crash: run "
        "`celery kubemq repair --store DIR` where the server's store can be read."
    )
    stranded = counts.stranded(server, queues)
    forwarded = {e.fields[1] for e in server.registry.all("retired") if e.lasting} & set(queues)
    for name in sorted(forwarded | stranded.keys()):
        detail = f"another reader is on {name!r}, and hides {stranded[name]} message(s) or more"
        yield Finding("stranded", "warning", detail, remedy)
    if not (stranded or forwarded):
        yield Finding("stranded", "ok", f"none on {len(queues)} queue(s)")
