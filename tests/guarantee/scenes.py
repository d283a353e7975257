"""What a consumer does, one scene at a time. Faults strike from the call of `arm` onwards."""

import time

from kombu import Connection, Queue

from kubemq_celery._journal import keeper
from kubemq_celery._model.records import Record, queue_record
from kubemq_celery._store.readers import QueueReader
from kubemq_celery_common.copies import moved
from kubemq_celery_common.reader import Reader
from tests.support.deployment import after, wait_until
from tests.support.interposer import Interposer

from .trial import QUEUE, lead


def receive(trial, count, **options):
    trial.send(count)
    consumer = trial.consume(**options)
    trial.drain_until(lambda: len(trial.held) == count)
    return consumer


def hold(trial, count, **options):
    """A death before the take has ended would be a fault at two steps."""
    consumer = receive(trial, count, **options)
    wait_until(lambda: not trial.size())
    return consumer


def taking(trial):
    trial.arm()
    receive(trial, 3)


def dispatching_for_another(trial):
    hold(trial, 1, prefetch_count=1)
    with trial.bystander() as drain:
        trial.arm()
        trial.send(4)
        trial.drain_until(lambda: drain() and len(trial.finished) >= 4)


def being_served_by_another(trial):
    with trial.bystander(prefetch_count=1, settle=False) as drain:
        trial.send(1)
        wait_until(lambda: drain() and trial.delivered)
        trial.arm()
        trial.send(3)
        trial.consume(on_message=trial.finish)
        trial.drain_until(lambda: drain() and len(trial.finished) >= 3)


def acking(trial):
    keeper._WORTH_A_SWEEP = 1
    hold(trial, 3)
    trial.arm()
    trial.finish(trial.held[0])
    trial.finish(trial.held[2])
    trial.drain_until(lambda: trial.has_done("Take journal"))
    trial.drain_until(after(0.05))


def rejecting(trial):
    consumer = hold(trial, 2)
    consumer.cancel()
    trial.arm()
    trial.held[0].reject()
    trial.held[1].requeue()
    trial.drain_until(lambda: trial.has_done("Send journal"))


def with_some_undelivered(trial):
    """Leave two messages with the consumer, and one that it has not yet been given."""
    trial.send(3)
    consumer = trial.consume()
    trial.drain_until(lambda: len(trial.held) == 2)
    wait_until(lambda: not trial.size())
    return consumer


def cancelling(trial):
    consumer = with_some_undelivered(trial)
    trial.arm()
    consumer.cancel()
    trial.drain_until(trial.size)


def shutting_down(trial):
    with_some_undelivered(trial)
    trial.arm()
    trial.finish(trial.held[0])
    trial.victim.release()


def moving_a_delay(trial):
    """The tasks are put on a rung by hand, as an ETA could pass before a slow machine sent them."""
    trial.send(3)
    rung = f"kombu.delay.{QUEUE}.0"
    for page in Reader(trial.server.client, QUEUE).pages():
        trial.server.send(moved(each, rung) for each in page)
    trial.server.registry.put(Record("uses", QUEUE, (rung,)))
    trial.consume("other")
    trial.arm()
    lead(trial.victim)
    trial.drain_until(lambda: trial.size() >= 3 and trial.has_done("Take delay"))


def renewing(trial):
    trial.send(3)
    trial.consume("other")
    trial.arm()
    registry = trial.server.registry
    registry.put(queue_record(QUEUE), Record("renewal", QUEUE, (1, 0.0, time.time())))
    lead(trial.victim)
    trial.drain_until(lambda: not registry.one("renewal", QUEUE).fields[2])


def rescuing(trial):
    trial.send(4)
    with Interposer(trial.broker.address) as proxy:
        dead, got = Connection(proxy.url, transport_options={"max_retries": 0}), []
        dead.Consumer([Queue(QUEUE)], on_message=got.append).consume()
        while len(got) < 4:
            dead.drain_events(timeout=60)
        wait_until(lambda: not trial.size())
        proxy.arm()
        got[1].ack()
        trial.finished[1] += 1
        wait_until(lambda: ("Send journal", 1) in proxy.steps)
        wait_until(after(0.1))
    dead.release()
    (lost,) = trial.seats()
    trial.consume("other")
    trial.arm()
    lead(trial.victim)
    trial.drain_until(lambda: lost not in trial.seats())


def salvaging(trial):
    """The channel is retired by hand, as finding a dead reader can itself repeat a task."""
    trial.send(4)
    QueueReader(trial.server, QUEUE, QUEUE, lambda: None).on_stranding()
    trial.arm()
    trial.consume(on_message=trial.finish)
    trial.drain_until(lambda: len(trial.finished) == 4)


#: Each scene, with the calls that are spoilt in it. In the first, every call is.
SCENES = {
    taking: ["Peek queue", "Send journal", "Take queue", "SendEvent registry", "Signal echo"],
    dispatching_for_another: ["Send journal", "Take queue", "Signal share"],
    being_served_by_another: ["Signal want", "Send journal"],
    acking: ["Send journal", "Peek journal", "Take journal"],
    rejecting: ["Send queue", "Send journal"],
    cancelling: ["Send queue"],
    shutting_down: ["Send queue", "Send journal", "Pad journal", "Peek journal", "Take journal"],
    moving_a_delay: ["Peek delay", "Send queue", "Take delay"],
    renewing: ["Send queue", "Take queue"],
    rescuing: ["SendEvent seat", "Peek journal", "Take journal", "Send queue"],
    salvaging: ["Send forward"],
}
