"""The transport's options, and how a Kombu connection carries its URL."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from kubemq_celery_common import values
from kubemq_celery_common.messages import Message
from kubemq_celery_common.settings import Settings, option
from kubemq_celery_common.url import DEFAULT_PORT, format_address

from . import envelope as env
from .channels import DEAD_LETTERS
from .routing import QueueSpec

_TWO_WEEKS = 14 * 86400.0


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
        settings = cls.read(
            url := _url_of(connection), connection.transport_options, connection.ssl
        )
        # Celery's broker_port and broker_password fill in what the URL leaves out.
        if connection.port and not re.search(r":\d+\s*(/[^@]*)?$", url):
            settings = replace(settings, port=int(connection.port))
        if connection.password and not settings.has_token:
            settings = replace(settings, auth_token=str(connection.password).strip())
        return settings


def _url_of(connection: Any) -> str:
    # Each clone of a connection that has failed over gains another "kubemq+".
    hostname = re.sub(r"(?i)^(\s*kubemq\+)+", "", connection.hostname or "localhost")
    if "://" in hostname:
        return hostname
    # After a failover the fields arrive parsed, and only the transport's name says TLS.
    tls = str(connection.transport_cls).lower().endswith("+tls")
    token = quote(connection.password or "", safe="")
    address = format_address(hostname, connection.port or DEFAULT_PORT)
    return f"{'tls' if tls else 'kubemq'}://:{token}@{address}"
