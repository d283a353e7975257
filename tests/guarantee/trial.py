"""One run of a scene on a broker of its own: a victim meets one fault, and a rescuer follows."""

import contextlib
from collections import Counter
from functools import partial
from typing import NamedTuple

from kombu import Connection, Queue
from kombu.exceptions import OperationalError

import kubemq_celery  # noqa: F401
from kubemq_celery._journal import keeper
from kubemq_celery._model.routing import QueueSpec
from kubemq_celery._model.settings import TransportSettings
from kubemq_celery._store import counts
from kubemq_celery._store.queues import Queues
from kubemq_celery_common import KubeMQError
from pytest_kubemq import FakeKubeMQ, KubeMQProcess
from tests.support import pace
from tests.support.deployment import wait_until
from tests.support.interposer import HANG, Interposer
from tests.support.isolation import stop_lasting_threads

QUEUE, DEAD = "tasks", "dead"
#: A short deadline, so that a hang is over soon.
HANG_OPTIONS = {"connection_timeout": 1.5, "max_send_size": 100_000}
OPTIONS = {"dead_letter_queue": DEAD, "max_retries": 0}


class Outcome(NamedTuple):
    steps: list
    sent: list
    delivered: Counter
    finished: Counter


_WORTH_A_SWEEP = keeper._WORTH_A_SWEEP


def lead(connection):
    """Have a consumer do the fleet's maintenance, as a worker would."""
    connection.default_channel._receivers._node.maintenance.stand_for_lead()


def play(binary, profile, scene, case):
    """Run a trial on a server binary, or with None on the fake."""
    pace.shorten(0.2)
    keeper._WORTH_A_SWEEP = _WORTH_A_SWEEP
    make = partial(KubeMQProcess, binary) if binary else FakeKubeMQ
    with make(profile=profile) as broker:
        try:
            trial = Trial(broker, *case).run(scene)
        finally:
            stop_lasting_threads()
    return Outcome(trial.proxy.steps, trial.sent, trial.delivered, trial.finished)


class Trial:
    def __init__(self, broker, step, fault):
        self.broker, self._step, self._fault = broker, step, fault
        self.sent = []
        #: How often each task was handed to a live consumer, and how often one was done with it.
        self.delivered, self.finished = Counter(), Counter()
        self.held = []
        self._stack = contextlib.ExitStack()
        self.server = Queues(TransportSettings.read(broker.url, {}))

    def run(self, scene):
        with self._stack:
            self.proxy = self._stack.enter_context(Interposer(self.broker.address))
            options = OPTIONS | (HANG_OPTIONS if self._fault == HANG else {})
            self.victim = Connection(self.proxy.url, transport_options=options)
            with contextlib.suppress(KubeMQError, OperationalError):
                try:
                    scene(self)
                finally:
                    self.proxy.disarm()
                    self.victim.release()
            self.proxy.overdue.set()
            self._rescue()
        return self

    def arm(self):
        self.proxy.arm(self._step, self._fault)

    def send(self, count):
        with Connection(self.broker.url) as connection:
            for _ in range(count):
                self.sent.append(key := len(self.sent))
                connection.Producer().publish(key, routing_key=QUEUE)

    def consume(self, queue=QUEUE, on_message=None, **options):
        def receive(message):
            if not self.proxy.dead:
                self.delivered[message.payload] += 1
            (on_message or self.held.append)(message)

        channel = self.victim.default_channel
        consumer = self.victim.Consumer([Queue(queue)], channel, on_message=receive, **options)
        consumer.consume()
        return consumer

    def finish(self, message):
        if not self.proxy.dead:
            self.finished[message.payload] += 1
        message.ack()

    def drain_until(self, condition):
        """The victim must get there, unless it is told that its connection has failed."""

        def step():
            if self.proxy.dead:
                raise KubeMQError("dead")
            with contextlib.suppress(TimeoutError):
                self.victim.drain_events(timeout=0.02)
            return condition()

        wait_until(step, 30, pause=0, describe=self.describe)

    @contextlib.contextmanager
    def bystander(self, settle=True, **options):
        """Yield a call that lets a consumer with a sound link take what it has been sent."""

        def receive(message):
            self.delivered[message.payload] += 1
            if settle:
                self.finished[message.payload] += 1
                message.ack()

        def drain():
            with contextlib.suppress(TimeoutError):
                while True:
                    connection.drain_events(timeout=0.02)
            return connection

        with Connection(self.broker.url) as connection:
            connection.Consumer(
                [Queue(QUEUE), Queue(DEAD)], on_message=receive, **options
            ).consume()
            yield drain

    def has_done(self, name):
        return any(each == name for each, _ in self.proxy.steps)

    def size(self, queue=QUEUE):
        return counts.size(self.server, QueueSpec(queue))

    def seats(self):
        claims = self.server.registry.all("claim")
        return {e.subject for e in claims if e.subject.startswith("kombu.seat.") and e.fields[1]}

    def describe(self):
        state = f"{self.finished} {self.seats()}"
        return f"{self._fault} at {self._step}: {state}\n{self.broker._report()}"

    def _rescue(self):
        def all_is_done():
            drain()
            is_alone = len(self.seats()) == 1
            return self.finished.keys() >= set(self.sent) and is_alone and not self.size()

        with self.bystander() as drain:
            lead(drain())
            wait_until(all_is_done, 30, describe=self.describe)
