"""Reaching an app's broker, queues and backend from a command."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from celery.backends.base import DisabledBackend

from kubemq_celery_common import ConfigurationError, ConnectionFailed, values

from .._model.channels import CHECKPOINT
from .._model.routing import QueueSpec
from .._model.settings import TransportSettings
from .._store.queues import Queues


def has_stored_results(app: Any) -> bool:
    """Whether any process can read a result. With rpc://, only the task's sender can."""
    return not isinstance(app.backend, DisabledBackend) and app.backend.as_uri() != "rpc://"


def in_namespace(settings: TransportSettings, typed: str | None) -> TransportSettings:
    """Return the settings for a namespace that was given as a flag. An empty one means none."""
    if typed is None:
        return settings
    try:
        return replace(settings, namespace=typed.strip() and values.label(typed))
    except ValueError as expected:
        raise ConfigurationError(f"A namespace must be {expected}, not {typed!r}") from None


def connect(app: Any, namespace: str | None = None) -> Queues:
    """Return the first of the app's brokers that answers, without waiting for any to come up."""
    with app.connection_for_read() as connection:
        if connection.transport.driver_type != "kubemq":
            raise ConfigurationError(f"The broker is not KubeMQ: {connection.as_uri()}")
        options, use_ssl = connection.transport_options, connection.ssl
        failover = [TransportSettings.read(url, options, use_ssl) for url in connection.alt]
        current = TransportSettings.of(connection)
        servers = [Queues(in_namespace(each, namespace)) for each in failover or [current]]
    for server in servers[:-1]:
        with contextlib.suppress(ConnectionFailed):
            server.client.ping()
            return server
    servers[-1].client.ping()
    return servers[-1]


def known_queues(app: Any, server: Queues) -> list[str]:
    """Return the app's queues and those that any process has used, less the dead-letter queue."""
    used = set(server.known()) - {server.settings.dead_letters}
    return sorted(used.union(queue.name for queue in app_queues(app)))


def other_namespaces(server: Queues) -> list[Queues]:
    """Return a view of each other namespace in which a process has read the registry."""
    pattern = re.compile(rf"(?:ns\.([a-z0-9_-]+)\.)?{re.escape(CHECKPOINT)}")
    found = filter(None, map(pattern.fullmatch, server.client.list_channels() or ()))
    names = sorted({match[1] or "" for match in found} - {server.settings.namespace})
    return [Queues(replace(server.settings, namespace=name)) for name in names]


def app_queues(app: Any) -> list[QueueSpec]:
    """Return the queues that an app declares or routes to by name, but no temporary one."""
    routes = app.conf.task_routes
    named = routes.values() if isinstance(routes, Mapping) else ()
    routed = (each.get("queue") if isinstance(each, Mapping) else each for each in named)
    queues = app.amqp.queues
    missing = [
        queues.new_missing(e) for e in routed if e and isinstance(e, str) and e not in queues
    ]
    return [
        spec for each in (*queues.values(), *missing) if not (spec := QueueSpec.of(each)).temporary
    ]
