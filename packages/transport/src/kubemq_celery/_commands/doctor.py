"""The checks of ``celery kubemq doctor``. None changes what a queue holds."""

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
from kubemq_celery_common.census import take_census
from kubemq_celery_common.errors import warn_once
from kubemq_celery_common.messages import Message
from kubemq_celery_common.settings import KEY_PREFIX_WARNING, Settings, key_prefix_in

from .._model.channels import CANARY, lasting, levels, rungs
from .._model.routing import QueueSpec
from .._store.counts import heads, live_leases
from .._store.queues import Queues
from .._upkeep.canary import REMEDY, look_at_canary
from .._upkeep.losses import losses, uncover
from .connecting import app_queues, connect, has_stored_results, known_queues

#: With this many, the server takes about a minute to start.
_MANY_CHANNELS = 3000
#: Ping gives the time in whole seconds.
_SKEW = 2.0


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
            # Losses come first, as any read of a queue wipes out the evidence.
            own = {queue.name: queue for queue in app_queues(app)}
            findings += _losses(server, [own.get(e, QueueSpec(e)) for e in queues or own])
            findings += _store(server)
            findings += _stranding(server, queues or known_queues(app, server))
            findings += _workers(server)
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
    if client.depths(["kombu.probe"]):
        yield Finding("server", "ok", f"{version}; it reports depths, as the community server does")
    else:
        yield Finding(
            "server",
            "warning",
            f"{version}; it does not report depths, so it is not the community server",
            "Workers take one task a call, and a count holds a queue for a second. Add workers.",
        )
    yield Finding(
        "limits", "ok", f"delays up to {limits.delay} s, expirations up to {limits.expiration} s"
    )


def _settings(app: Any, server: Queues) -> Iterator[Finding]:
    settings, retention = server.settings, server.settings.server_retention
    keep_longer = "Raise STORE_MAX_RETENTION on the server, and set server_retention to match."
    if (prefix := key_prefix_in(app.conf.broker_transport_options)) and not settings.namespace:
        remedy = "If the server has only this deployment, just remove the option."
        yield Finding("settings", "failed", KEY_PREFIX_WARNING.format(prefix), remedy)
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
            "Set dead_letter_queue and max_receive_count.",
        )
    if app.conf.worker_pool == "eventlet":
        yield Finding("settings", "failed", "gRPC deadlocks under eventlet", "Use gevent.")


def _workers(server: Queues) -> Iterator[Finding]:
    live = live_leases(server)
    theirs = (each.fields[1] for each in server.registry.all("presence") if each.subject in live)
    if len(retentions := sorted({server.settings.server_retention, *theirs})) > 1:
        shown = ", ".join(f"{each:g} s" for each in retentions)
        detail = f"the workers and this app disagree on server_retention: {shown}"
        yield Finding("workers", "warning", detail, "Give every process the same.")
    else:
        yield Finding("workers", "ok", f"{len(live)} connected")


def _backend(app: Any) -> Iterator[Finding]:
    try:
        if stored := has_stored_results(app):
            app.conf.result_backend_always_retry = app.backend.always_retry = False
            app.backend.get_task_meta(uuid())
    except Exception as error:  # noqa: BLE001 - each backend has errors of its own
        remedy = "Check result_backend and its options, and that its server is up."
        yield Finding("backend", "failed", f"{type(error).__name__}: {error}", remedy)
    else:
        yield Finding("backend", "ok", "it answers" if stored else "none that stores results")


def _losses(server: Queues, queues: list[QueueSpec]) -> Iterator[Finding]:
    uncover(server, queues)
    if (census := take_census(server.client)) is None:
        return
    names = {*server.known(), *(queue.name for queue in queues)}
    channels = [channel for name in names for channel in lasting(name) + rungs(name)]
    for loss in losses(census, channels, server.registry):
        detail = f"the server deleted {loss.messages} unread message(s) of {loss.channel!r}"
        yield Finding("store", "warning", detail, loss.remedy)


def _store(server: Queues) -> Iterator[Finding]:
    client = server.client
    # A worker needs new channels to start. One probe an hour keeps a health check from adding many.
    probe = Message(f"kombu.probe.{time.time() // 3600:.0f}", b"probe")
    client.send(probe)
    client.take(probe.channel)
    server.registry.catch_up()
    yield Finding("store", "ok", "it makes new channels, and the registry can be read")
    if (census := take_census(client) or client.list_channels()) is not None:
        detail = f"the server has {len(census)}, and needs {3 * len(census)} open files for them"
        remedy = "At its limit it accepts no connection. Raise that, or set result_layout='shared'."
        if len(census) >= _MANY_CHANNELS:
            yield Finding("channels", "warning", detail, remedy)
        else:
            yield Finding("channels", "ok", detail)
    if client.depths([CANARY]):
        yield _retention(server)


def _retention(server: Queues) -> Finding:
    retention, canary = server.settings.server_retention, look_at_canary(server)
    if canary.gone_early:
        detail = f"the server deleted an idle channel within {canary.age:.0f} s, not {retention:g}"
        return Finding("retention", "warning", detail, REMEDY)
    if canary.age <= Settings.server_retention < retention:
        detail = "server_retention is over a day, but no idle channel has yet been seen to last one"
        return Finding("retention", "warning", detail, REMEDY)
    detail = f"STORE_MAX_PURGE_INACTIVE has spared an idle channel for {canary.age:.0f} s so far"
    return Finding("retention", "ok", detail)


def _stranding(server: Queues, queues: list[str]) -> Iterator[Finding]:
    found = heads(server.client, [channel for queue in queues for channel in levels(queue)])
    stranded = {name: head.stranded for name, head in found.items() if head.stranded}
    for name, count in stranded.items():
        # Not a failure: restarting a worker, as a failed probe would, frees nothing.
        yield Finding(
            "stranded",
            "warning",
            f"{count} message(s) on {name!r} are counted but not delivered",
            "Stop any other client that holds messages of this queue. If there is none, the "
            "server restored a dead consumer after a crash: run `celery kubemq repair --store DIR` "
            "where the server's store can be read.",
        )
    if not stranded:
        yield Finding("stranded", "ok", f"none on {len(queues)} queue(s)")
