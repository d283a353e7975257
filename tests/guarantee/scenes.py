"""What a consumer does, one scene at a time. Faults strike from the call of `arm` onwards."""

from kombu import Connection, Queue

from kubemq_celery._model.records import Record
from kubemq_celery._store.registry import registry_of
from tests.support.deployment import after, wait_until
from tests.support.interposer import Interposer

from .trial import QUEUE


def hold(trial, count, **options):
    trial.send(count)
    consumer = trial.consume(**options)
    trial.drain_until(lambda: len(trial.held) == count)
    return consumer


def taking(trial):
    trial.arm()
    hold(trial, 3)


def taking_quickly(trial):
    """All are settled at once but for one, which is moved from its page to the journal."""
    trial.send(1)
    trial.consume(on_message=lambda m: m.payload == 4 or trial.finish(m), prefetch_count=3)
    trial.drain_until(lambda: trial.finished)
    trial.arm()
    trial.send(8)
    trial.drain_until(lambda: len(trial.delivered) == 9 and not trial.stored(QUEUE))


def acking(trial):
    hold(trial, 3)
    trial.arm()
    trial.finish(trial.held[0])
    trial.finish(trial.held[2])
    trial.drain_until(lambda: trial.stored("kombu.journal") == 1)


def rejecting(trial):
    consumer = hold(trial, 2)
    consumer.cancel()
    trial.arm()
    trial.held[0].reject()
    trial.held[1].requeue()
    trial.drain_until(lambda: not trial.stored("kombu.journal"))


def with_some_undelivered(trial):
    """Leave two messages with the consumer, and one that it has not yet been given."""
    trial.send(3)
    consumer = trial.consume()
    trial.drain_until(lambda: len(trial.held) == 2)
    return consumer


def cancelling(trial):
    consumer = with_some_undelivered(trial)
    trial.arm()
    consumer.cancel()
    trial.drain_until(lambda: trial.stored(QUEUE) == 1)


def shutting_down(trial):
    with_some_undelivered(trial)
    trial.arm()
    trial.finish(trial.held[0])
    trial.victim.release()


def moving_a_delay(trial):
    """The tasks are put on a rung by hand, as an ETA could pass before a slow machine sent them."""
    trial.send(3)
    with trial.client.downstream() as stream:
        taken = stream.get(QUEUE, 3, wait=30)
        stream.move(taken, taken.messages, f"kombu.delay.{QUEUE}.0")
        stream.confirm(taken)
    trial.consume("other")
    trial.arm()
    registry_of(trial.client).offer(Record("delays", QUEUE))
    trial.drain_until(lambda: trial.stored(QUEUE) >= 3)


def recovering(trial):
    trial.send(4)
    with Interposer(trial.broker.address) as proxy:
        dead, got = Connection(proxy.url), []
        dead.Consumer([Queue(QUEUE)], on_message=got.append).consume()
        while len(got) < 4:
            dead.drain_events(timeout=60)
        proxy.arm()
        got[1].ack()
        trial.finished[1] += 1
        wait_until(lambda: ("SendQueueMessage journal", 1) in proxy.steps)
        wait_until(after(0.1))
    dead.release()
    lost = trial.leases()
    trial.consume("other")
    trial.arm()
    trial.drain_until(lambda: not lost & trial.leases())
    trial.drain_until(after(0.2))


#: Each scene, with calls that it must be seen to make.
SCENES = {
    taking: ["Take turn", "Peek queue", "Get queue", "ReQueueRange queue", "SendEvent registry"],
    taking_quickly: ["Get queue", "ReQueueRange queue", "ActiveOffsets queue"],
    acking: ["SendQueueMessage journal", "Get journal", "AckRange journal", "ReQueueRange journal"],
    rejecting: ["SendQueueMessage queue", "SendQueueMessage journal"],
    cancelling: ["Get journal", "ReQueueRange journal"],
    shutting_down: ["SendQueueMessage queue", "ReQueueRange journal", "AckAll lease"],
    moving_a_delay: ["Peek delay", "Get delay", "ReQueueRange delay"],
    recovering: ["Get lease", "Get journal", "SendQueueMessage queue", "AckRange journal"],
}
