"""The transport's options, and how a Kombu connection carries its URL."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from kubemq_celery_common import ConfigurationError, values
from kubemq_celery_common.messages import Message
from kubemq_celery_common.settings import Settings, option, option_in
from kubemq_celery_common.url import DEFAULT_PORT, format_address, parse_url

from . import envelope as env
from .channels import DEAD_LETTERS
from .routing import QueueSpec

_TWO_WEEKS = 14 * 86400.0

#: Each may name the namespace for a Kombu connection whose URL and options give none.
default_namespaces: list[Callable[[Any], str]] = []


@dataclass(frozen=True, kw_only=True)
class TransportSettings(Settings):
    dead_letter_queue: str = option("", values.text)
    dead_letter_retention: float = option(0.0, values.positive_seconds)
    dead_letter_failures: bool = option(False, values.flag)
    max_receive_count: int = option(0, values.count)
    message_expiration: float = option(0.0, values.seconds)
    #: It also bounds what a crash can make a very fast worker repeat.
    max_batch_size: int = option(64, values.positive_count)

    FOREIGN = frozenset(
        {
            "body_encoding",
            "callback",
            "connect_retries_timeout",
            "errback",
            "interval_max",
            "interval_start",
            "interval_step",
            "max_retries",
            "retry_errors",
        }
    )
    OBSOLETE = Settings.OBSOLETE | {
        "confirm_publish": "the server confirms every publish",
        "fanout_max_retries": "subscriptions come back with the connection, as Celery retries it",
        "polling_interval": "messages are pushed",
        "priority_steps": "set task_queue_max_priority, and note that the highest runs first",
        "queue_order_strategy": "queues take turns; to order tasks, set task_queue_max_priority",
        "purge_wait_seconds": "a purge ends as soon as the queue is empty",
        "visibility_timeout": "a task stays with its worker for as long as that lives",
        "wait_timeout": "messages are pushed",
    }

    @property
    def dead_letters(self) -> str:
        return self.dead_letter_queue or DEAD_LETTERS

    @property
    def dead_letter_lifetime(self) -> float:
        default = math.inf if self.dead_letter_queue else _TWO_WEEKS
        return self.dead_letter_retention or default

    def failed_too_often(self, queue: QueueSpec, message: Message) -> bool:
        # Celery's rpc:// backend requeues a reply each time that it reads a task's state.
        exempt = queue.temporary or queue.name == self.dead_letters
        return not exempt and 0 < self.max_receive_count <= env.number(message, env.FAILURES)

    @classmethod
    def of(cls, connection: Any) -> "TransportSettings":
        url, options = _url_of(connection), connection.transport_options
        if not (parse_url(url).namespace or option_in(options, "namespace")):
            default = next(filter(None, (ask(connection) for ask in default_namespaces)), "")
            options = {**options, "namespace": default}
        settings = cls.read(url, options, connection.ssl)
        if not connection.alt:
            settings.need_namespace_for("broker_vhost", str(connection.virtual_host).strip(" /"))
        # After a failover to another namespace, tasks would go where no worker looks.
        for other in filter(is_kubemq, connection.alt):
            if cls.read(other, options, connection.ssl).namespace != settings.namespace:
                raise ConfigurationError("Each URL of a failover list needs the same namespace")
        # Celery's broker_port and broker_password fill in what the URL leaves out.
        if connection.port and not re.search(r":\d+\s*(/[^@]*)?$", url):
            settings = replace(settings, port=int(connection.port))
        if (password := connection.password) and not settings.has_token:
            # From Kombu 5.7 it may be a function, so that it can be rotated.
            token = password if callable(password) else str(password).strip()
            settings = replace(settings, auth_token=token)
        return settings


def is_kubemq(url: object) -> bool:
    """Whether a URL, or the name of a transport, is one of ours."""
    return str(url).strip().lower().startswith("kubemq")


def _url_of(connection: Any) -> str:
    # Each clone of a connection that has failed over gains another "kubemq+".
    hostname = re.sub(r"(?i)^(\s*kubemq\+)+", "", connection.hostname or "localhost")
    if "://" in hostname:
        return hostname
    # After a failover the fields arrive parsed, and only the transport's name says TLS. The path
    # has become the virtual host.
    tls = str(connection.transport_cls).lower().endswith("+tls")
    token = quote(connection.password if isinstance(connection.password, str) else "", safe="")
    address = format_address(hostname, connection.port or DEFAULT_PORT)
    path = quote(connection.virtual_host or "") if connection.alt else ""
    return f"{'tls' if tls else 'kubemq'}://:{token}@{address}/{path}"
