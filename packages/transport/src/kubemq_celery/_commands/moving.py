"""``celery kubemq move``: sending waiting and scheduled tasks to another broker or namespace.

Each is removed only after its copy is published, so an interruption can repeat a few but lose none.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from celery.contrib.migrate import republish
from kombu import Connection, Producer
from kombu.transport import virtual

from kubemq_celery_common import ConfigurationError
from kubemq_celery_common.url import parse_url

from .._model import envelope as env
from .._model.settings import TransportSettings
from .._store.readers import Visitor
from .connecting import in_namespace
from .selection import Selection, Selector, Shelf
from .summary import Task

#: An interruption repeats at most one page.
_PAGE = 32


class Moved(NamedTuple):
    queue: str
    waiting: int
    scheduled: int


def move(
    app: Any, visitor: Visitor, queues: list[str], url: str | None, namespace: str | None
) -> Iterator[Moved]:
    source = visitor.server
    with app.connection_for_write(url) as target:
        if target.transport.driver_type == "kubemq":
            here, there = source.settings, _destination(app, target, url, namespace)
            target.transport._settings = there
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
            yield _move_queue(app, visitor, queue, producer)


def _destination(
    app: Any, target: Connection, url: str | None, namespace: str | None
) -> TransportSettings:
    """The namespace is that of ``--to-namespace`` or of the URL, or else the app's."""
    in_url = parse_url(url.partition(";")[0]).namespace if url else ""
    own = TransportSettings.of(app.connection_for_write()).namespace
    options = target.transport_options.items()
    others = {key: value for key, value in options if key.strip().lower() != "namespace"}
    target.transport_options = {**others, "namespace": in_url or own}
    settings = in_namespace(TransportSettings.of(target), namespace)
    if in_url not in ("", settings.namespace):
        raise ConfigurationError(f"--to has the namespace {in_url!r}, so leave out --to-namespace")
    return settings


def _move_queue(app: Any, visitor: Visitor, queue: str, producer: Producer) -> Moved:
    decoder, unreadable = Connection("memory://").channel(), 0

    def send(tasks: list[Task]) -> list[Task]:
        nonlocal unreadable
        for task in tasks:
            if envelope := task.envelope:
                properties = envelope["properties"]
                properties.setdefault("delivery_tag", "")
                if properties.get("expiration") is not None:  # Stored in ms, but published in s.
                    properties["expiration"] = env.time_to_live(envelope, {})
                if task.fields and "task" not in envelope["headers"]:
                    envelope["headers"][env.TASK_HEADER] = env.task_header(task.fields)
                republish(producer, virtual.Message(envelope, decoder), "", queue)
            else:
                visitor.server.set_aside(queue, task.message)
                unreadable += 1
        return tasks

    def empty(shelf: Shelf) -> int:
        before = unreadable
        with closing(Selection(app, visitor, shelf, Selector(queues=[queue]))) as selection:
            return selection.change(send, page=_PAGE) - unreadable + before

    scheduled = empty("scheduled")  # First, as a worker may be moving them to the queue.
    return Moved(queue, empty("waiting"), scheduled)
