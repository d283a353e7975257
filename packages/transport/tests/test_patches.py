"""What each patch relies on in Celery. If one fails, Celery has changed under that patch."""

import inspect

import flower.utils.broker
import flower.views
import pytest
from celery import beat, platforms
from celery.bin import migrate
from celery.concurrency import asynpool
from celery.worker import loops
from celery.worker.consumer import Consumer, gossip, mingle

from kubemq_celery._celery import patches

RELIES_ON = {
    "keep_grpc_files_in_children": [
        (beat, "platforms.close_open_fds("),
        (platforms.DaemonContext, " close_open_fds(keep)"),
    ],
    "show_queues_in_flower": [
        (flower.views, "Broker(app.broker_uri_with_password,"),
        (flower.utils.broker.Broker, "def __new__(cls, broker_url"),
    ],
    "migrate_into_the_namespace": [(migrate, "migrate_tasks(Connection(source),")],
    "allow_mingle_and_gossip": [
        (mingle, "in self.compatible_transports"),
        (gossip, "in self.compatible_transports"),
    ],
    "reject_what_cannot_be_handled": [
        (loops.asynloop, "obj.create_task_handler()"),
        (loops.synloop, "obj.create_task_handler()"),
    ],
    "describe_tasks_in_headers": [],
    "keep_failed_tasks": [],
    "back_off_when_refused": [
        (Consumer, "blueprint.restart(self)"),
        (Consumer, "self.on_connection_error_after_connected(exc)"),
        (Consumer.on_connection_error_after_connected, " warn("),
    ],
    "ignore_malformed_gossip": [(gossip, "c.gossip = self"), (gossip, "partial(self.on_message")],
    "wake_on_call_soon": [(Consumer, "def call_soon(self, p, *args, **kwargs)")],
    "ack_before_shutdown": [
        (Consumer, "def perform_pending_operations"),
        (Consumer, "def shutdown"),
    ],
    "keep_started_jobs_at_shutdown": [
        (Consumer, "on_close=self.on_close"),
        (asynpool, "job._write_to = "),
    ],
}


def test_every_patch_is_covered():
    ours = inspect.getmembers(patches, callable)
    assert {
        name for name, each in ours if each.__module__ == patches.__name__ and name[0] != "_"
    } == RELIES_ON.keys()


@pytest.mark.parametrize("patch", RELIES_ON)
def test_celery_is_still_as_the_patch_expects(patch):
    assert [text for part, text in RELIES_ON[patch] if text not in inspect.getsource(part)] == []
