"""Consumers go on after a process that dispatches nothing, such as upkeep, has borrowed a queue."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from kombu import Queue

from kubemq_celery._commands.connecting import connect
from kubemq_celery._model.credit import Want
from kubemq_celery._store.readers import visit


@pytest.fixture
def borrowed(deployment):
    """Hold the queue until its block has ended and a consumer has lent credit for it.

    The borrower then stays in the fleet, so nothing that it was lent comes back by its leaving.
    """
    lent = threading.Event()
    with visit(connect(deployment.app)) as visitor:
        handlers = visitor.claims.member.handlers
        answer = handlers["want"]

        def notice(sender, fields, body):
            answer(sender, fields, body)
            if Want(*fields).limit:
                lent.set()

        @contextlib.contextmanager
        def borrowed():
            with visitor.channel(deployment.queue, deployment.queue):
                yield
                assert lent.wait(60)

        handlers["want"] = notice
        yield borrowed


def test_a_worker_gets_its_credit_back(deployment, borrowed):
    deployment.worker(pool="solo")
    with borrowed():
        deployment.send("work", "meanwhile")
    deployment.send("work", "afterwards")
    deployment.wait_for_count(2)
    assert deployment.ran() == ["meanwhile", "afterwards"]


def test_a_polling_read_asks_the_next_holder(deployment, borrowed):
    deployment.send("work", "key")
    with deployment.app.connection_for_read() as connection, ThreadPoolExecutor() as pool:
        with borrowed():
            read = pool.submit(Queue(deployment.queue)(connection).get, no_ack=True)
        assert read.result().decode()[0] == ["key"]
