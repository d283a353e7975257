"""Reaching an app's broker from a command."""

import contextlib
from typing import Any

from kubemq_celery_common import ConfigurationError, ConnectionFailed

from .._model.settings import TransportSettings
from .._store.queues import Queues


def connect(app: Any) -> Queues:
    """Return the first of the app's brokers that answers, without waiting for any to come up."""
    with app.connection_for_read() as connection:
        if connection.transport.driver_type != "kubemq":
            raise ConfigurationError(f"The broker is not KubeMQ: {connection.as_uri()}")
        options, use_ssl = connection.transport_options, connection.ssl
        failover = [TransportSettings.read(url, options, use_ssl) for url in connection.alt]
        servers = [Queues(each) for each in failover or [TransportSettings.of(connection)]]
    for server in servers[:-1]:
        with contextlib.suppress(ConnectionFailed):
            server.client.ping()
            return server
    servers[-1].client.ping()
    return servers[-1]
