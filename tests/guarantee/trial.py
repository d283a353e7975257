"""One run of a scene on a broker of its own: a victim meets one fault, and a rescuer follows."""

import contextlib
from collections import Counter
from functools import partial
from typing import NamedTuple

from kombu import Connection, Queue
from kombu.exceptions import OperationalError

import kubemq_celery  # noqa: F401
from kubemq_celery._model.settings import TransportSettings
from kubemq_celery._store.registry import registry_of
from kubemq_celery_common import KubeMQError
from kubemq_celery_common.client import Client
from pytest_kubemq import FakeKubeMQ, KubeMQProcess
from tests.support.deployment import wait_until
from tests.support.interposer import HANG, Interposer

QUEUE, DEAD = "tasks", "dead"
#: A short deadline, so that a hang is over soon.
HANG_OPTIONS = {"connection_timeout": 2}
OPTIONS = {"dead_letter_queue": DEAD, "max_retries": 0}


class Outcome(NamedTuple):
    steps: list
    sent: list
    delivered: Counter
    finished: Counter


def play(binary, scene, case):
    """Run a trial on a server binary, or with None on the fake."""
    make = partial(KubeMQProcess, binary) if binary else FakeKubeMQ
    with make() as broker:
        trial = Trial(broker, *case).run(scene)
    return Outcome(trial.proxy.steps, trial.sent, trial.delivered, trial.finished)


class Trial:
    def __init__(self, broker, step, fault):
        self.broker, self._step, self._fault = broker, step, fault
        self.sent = []
        #: How often each task was handed to a live consumer, and how often one was done with it.
        self.delivered, self.finished = Counter(), Counter()
        self.held = []
        self._stack = contextlib.ExitStack()
        self.client = Client(TransportSettings.read(broker.url, {}))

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
                self.victim.drain_events(timeout=0.1)
            return condition()

        wait_until(step, 30, pause=0, describe=self.describe)

    def stored(self, *kinds):
        """Count what is on the channels whose names start in one of these ways."""
        names = [name for name in self.broker.channels() if name.startswith(kinds)]
        return sum(depth.waiting for depth in self.client.depths(names).values())

    def leases(self):
        return {each.subject for each in registry_of(self.client).all("lease")}

    def describe(self):
        return f"{self._fault} at {self._step}: {self.finished}\n{self.broker._report()}"

    def _rescue(self):
        def finish(message):
            self.delivered[message.payload] += 1
            self.finished[message.payload] += 1
            message.ack()

        def all_is_done():
            with contextlib.suppress(TimeoutError):
                while True:
                    rescuer.drain_events(timeout=0.1)
            own = rescuer.default_channel._receiving.lease_id
            return (
                self.finished.keys() >= set(self.sent)
                and self.leases() <= {own}
                and not self.stored("kombu.delay", "kombu.journal", QUEUE, DEAD)
            )

        with Connection(self.broker.url) as rescuer:
            rescuer.Consumer([Queue(QUEUE), Queue(DEAD)], on_message=finish).consume()
            wait_until(all_is_done, 30, describe=self.describe)
