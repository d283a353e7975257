"""Counts leave out pads, and never take a task for one."""

import pytest

from kubemq_celery._commands.connecting import connect
from kubemq_celery._store.readers import QueueReader


@pytest.fixture
def new_reader(deployment):
    """Nothing closes these readers, so they leave what one that has died would."""
    deployment.send("work", "first")
    server = connect(deployment.app)
    server.registry.catch_up()
    return lambda: QueueReader(server, deployment.queue, deployment.queue, confirm=lambda: None)


@pytest.mark.parametrize("recorded", ["before the take", "during the take"])
def test_a_reader_that_dies_after_a_take_of_pads_hides_no_task(deployment, new_reader, recorded):
    reader = new_reader()
    reader.add_pad()
    page = reader.peek(2)
    assert reader.shows_end
    if recorded == "before the take":
        reader.record_pads()
    reader.remove(page)
    if recorded == "during the take":
        reader.record_pads()
    reader.finish()
    deployment.send("work", "second")
    deployment.wait_for_size(1)


def test_pads_that_the_server_has_deleted_are_forgotten(deployment, new_reader):
    registry = connect(deployment.app).registry
    registry.put(registry.successor("position", deployment.queue, 0, 2, lasting=True))
    reader = new_reader()
    reader.remove(reader.peek())
    deployment.wait_for(lambda: not (reader.poll(1, lambda: None) or reader.pads))
    reader.close()
    deployment.send("work", "second")
    deployment.wait_for_size(1)


def test_a_loss_that_may_include_pads_is_reported_as_a_bound(deployment, new_reader, caplog):
    reader = new_reader()
    reader.peek()
    reader.add_pad()
    reader.close()
    reader.client.take(deployment.queue, gone := 1 + reader.pads)
    deployment.send("work", "second")
    assert len((successor := new_reader()).peek()) == 1
    assert f"deleted up to {gone} unread" in caplog.text
    assert successor.inherited_pads == 0
