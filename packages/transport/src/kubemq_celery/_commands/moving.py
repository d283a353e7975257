"""``celery kubemq move``: sending waiting and scheduled tasks to another broker or namespace.

Each is removed only after its copy is published, so an interruption can repeat a few but lose none.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from celery.contrib.migrate import republish
from kombu import Connection, Producer
from kombu.transport import virtual

from kubemq_celery_common import ConfigurationError

from .._model import envelope as env
from .._model.channels import rungs
from .._model.routing import QueueSpec
from .._model.settings import TransportSettings
from .._store.pager import Page
from .._store.queues import Queues
from .._store.walk import walk
from .connecting import options_in

#: An interruption repeats at most one page.
_PAGE = 32


class Moved(NamedTuple):
    queue: str
    waiting: int
    scheduled: int


def move(
    app: Any, source: Queues, queues: list[str], url: str | None, namespace: str | None
) -> Iterator[Moved]:
    with app.connection_for_write(url) as target:
        if target.transport.driver_type == "kubemq":
            target.transport_options = options_in(app, namespace)
            here, there = source.settings, TransportSettings.of(target)
            if (here.address, here.namespace) == (there.address, there.namespace):
                raise ConfigurationError(
                    "The tasks are there already: name a broker or a namespace"
                )
        elif namespace:
            raise ConfigurationError(f"Only KubeMQ has namespaces, and {target.as_uri()} does not")
        else:  # Our options mean nothing there, and RabbitMQ confirms a publish only if asked.
            target.transport_options = {"confirm_publish": True}
        producer = Producer(target.ensure_connection(max_retries=0).default_channel)
        for queue in queues:
            producer.maybe_declare(app.amqp.queues.get(queue) or app.amqp.queues.new_missing(queue))
            yield _move_queue(source, queue, producer)


def _move_queue(source: Queues, queue: str, producer: Producer) -> Moved:
    decoder = Connection("memory://").channel()

    def send(page: Page) -> int:
        sent = 0
        for message in page.messages:
            if envelope := env.load(message.body):
                properties = envelope["properties"]
                properties.setdefault("delivery_tag", "")
                if properties.get("expiration") is not None:  # Stored in ms, but published in s.
                    properties["expiration"] = env.time_to_live(envelope, {})
                republish(producer, virtual.Message(envelope, decoder), "", queue)
                sent += 1
            elif message.metadata != env.FILLER:
                source.set_aside(queue, message)
            page.ack([message])
        return sent

    def empty(channels: dict[str, int | None]) -> int:
        return sum(sum(walk(source.client, *each, send, _PAGE)) for each in channels.items())

    # From the top, and the queue last: a worker may be moving tasks the same way.
    used = source.delay_channels(queue)
    scheduled = sum(empty(source.survey([each])) for each in reversed(rungs(queue)) if used)
    return Moved(queue, empty(source.ready_channels(QueueSpec(queue))), scheduled)
