"""What each released format stored is read whole."""

import pytest
from kombu import Exchange, Queue

from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.settings import Settings
from tests.support.commands import ask
from tests.support.deployment import after
from tests.support.released import COMMITS, unpack

# The earlier releases need QueuesInfo.
pytestmark = pytest.mark.kubemq(profile="community")


@pytest.fixture(params=COMMITS)
def old(request, deployment, tmp_path_factory):
    release = unpack(tmp_path_factory.mktemp("released"), request.param)
    where = deployment.script(
        "import kubemq_celery; print(kubemq_celery.__file__)", release=release
    )
    assert "released" in where
    return {"release": release}


def test_what_the_last_release_stored_is_read_whole(deployment, old, tmp_path):
    exchange, bound = Exchange(deployment.name("orders"), "topic"), deployment.name("bound")
    queues = [Queue(deployment.queue), Queue(bound, exchange, "order.#")]
    deployment.configure(
        task_acks_late=True,
        task_queue_max_priority=9,
        broker_transport_options={"dead_letter_queue": deployment.name("dead")},
    )
    gate = str(tmp_path / "gate")
    victim = deployment.worker(task_queues=queues, worker_prefetch_multiplier=2, **old)
    deployment.script("reject.delay('dead', False, True); work.delay('done')", **old)
    deployment.wait_for_count(1)
    deployment.script(f"for key in range(4): work.delay(f'held {{key}}', 0, {gate!r})", **old)
    deployment.wait_for(lambda: victim.log.count("] received") == 6)
    deployment.wait_for(after(0.3))  # Time to move them to its journal.
    victim.kill()
    client = Client(Settings.read(deployment.url, {}))
    tags = {"kombu-dead-from": deployment.queue, "kombu-dead-reason": "unreadable"}
    client.send(Message(f"kombu.aside.{deployment.queue}.unreadable", b"foreign", tags))
    deployment.script(
        "work.delay('waiting'); work.apply_async(['urgent'], priority=9)\n"
        "work.apply_async(['native'], countdown=5); work.apply_async(['ladder'], countdown=14)",
        **old,
    )
    (tmp_path / "gate").touch()

    deployment.send("work", "routed", exchange=exchange.name, routing_key="order.new")
    deployment.wait_for_size(1, bound)
    assert [each["task"] for each in ask(deployment, "dead-letters", "list")] == ["reject"]
    assert [each["args"] for each in ask(deployment, "scheduled", "list")] == ["['ladder']"]
    worker = deployment.worker(concurrency=1)
    deployment.wait_for_count(9)
    ran = deployment.ran()
    assert ran[0] == "done" and ran.index("urgent") < ran.index("waiting")
    held = [f"held {key}" for key in range(4)]
    assert sorted(ran[1:]) == [*held, "ladder", "native", "urgent", "waiting"]
    reasons = [each["reason"] for each in ask(deployment, "dead-letters", "list")]
    assert reasons == ["rejected", "unreadable"]
    assert "deleted" not in worker.log
