"""The checks of ``celery kubemq doctor``. None changes a queue."""

import time
import warnings
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, Literal, NamedTuple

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

from .._model.channels import TOP_LEVEL, queue_channel
from .._store.queues import Queues
from .._upkeep.losses import CAUSES
from .connecting import connect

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
            queues = queues or list(app.amqp.queues)
            findings += _store(server, queues)
            findings += _stranding(server, queues)
        except ConfigurationError as error:
            remedy = "Correct broker_url or broker_transport_options."
            findings.append(Finding("settings", "failed", str(error), remedy))
        except AuthenticationFailed as error:
            remedy = "Check auth_token, tls_ca_file, tls_cert_file and tls_key_file."
            findings.append(Finding("access", "failed", str(error), remedy))
        except KubeMQError as error:
            remedy = "Check that the server is up, and that the URL names its gRPC port."
            findings.append(Finding("connection", "failed", str(error), remedy))
    return findings + [
        Finding("settings", "warning", str(each.message), "Remove or correct it.")
        for each in caught
        if each.category is KubeMQWarning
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


def _channels_of(queues: list[str]) -> list[str]:
    return [queue_channel(queue, level) for queue in queues for level in range(TOP_LEVEL + 1)]


def _store(server: Queues, queues: list[str]) -> Iterator[Finding]:
    if (census := take_census(server.client)) is not None:
        for name in _channels_of(queues):
            if dropped := census[name].dropped:
                detail = f"the server deleted {dropped} unread message(s) of {name!r}"
                yield Finding("store", "warning", detail, f"Raise its {CAUSES}.")
    # A worker needs new channels to start. One probe an hour keeps a health check from adding many.
    probe = Message(f"kombu.probe.{time.time() // 3600:.0f}", b"probe")
    try:
        server.client.send(probe)
        server.client.take(probe.channel)
    except Refused as error:
        yield Finding("store", "failed", str(error), "Raise that limit, and restart the server.")
    else:
        yield Finding("store", "ok", "it makes new channels")


def _stranding(server: Queues, queues: list[str]) -> Iterator[Finding]:
    client, channels = server.client, _channels_of(queues)
    before = {name: depth for name, depth in client.depths(channels).items() if depth.waiting}
    watches = {name: client.watch(name, 1) for name in before}
    hidden = [name for name, watch in watches.items() if watch.result() is None]
    after = client.depths(hidden) if hidden else {}
    stranded = [name for name in hidden if after.get(name) == before[name]]
    for name in stranded:
        # Not a failure: restarting a worker, as a failed probe would, frees nothing.
        yield Finding(
            "stranded",
            "warning",
            f"{before[name].waiting} message(s) on {name!r} are counted but not delivered",
            "Stop any other client that holds messages of this queue. If there is none, the "
            "server restored a dead consumer after a crash: run `celery kubemq repair --store DIR` "
            "where the server's store can be read.",
        )
    if not stranded:
        yield Finding("stranded", "ok", f"none on {len(queues)} queue(s)")
