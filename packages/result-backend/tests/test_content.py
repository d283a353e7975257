import pickle
import secrets
from datetime import datetime, timezone
from decimal import Decimal
from uuid import uuid4

import pytest
from celery import states
from celery.app.task import Context
from celery.backends.base import Backend
from celery.exceptions import SoftTimeLimitExceeded
from kombu import compression
from kombu.exceptions import ContentDisallowed, EncodeError

LARGE_MESSAGES = pytest.mark.kubemq(max_message_bytes=100 * 2**20)
SERIALIZERS = ["json", "pickle", "msgpack", "yaml"]


@pytest.mark.parametrize("serializer", SERIALIZERS)
def test_each_serializer_carries_values_and_exceptions(make_app, serializer):
    config = {"result_serializer": serializer, "result_accept_content": [serializer]}
    writer, reader = make_app(**config).backend, make_app(**config)
    value = {"text": "заказ", "list": [1, 2.5, None], "bytes": b"\xff\x00"}
    writer.mark_as_done("good", value)
    writer.mark_as_failure("bad", KeyError("missing"), "Traceback: line 1")
    assert reader.AsyncResult("good").get(timeout=10) == value
    with pytest.raises(KeyError, match="missing"):
        reader.AsyncResult("bad").get(timeout=10)
    assert reader.AsyncResult("bad").traceback == "Traceback: line 1"


def test_a_soft_time_limit_that_strikes_while_a_state_is_encoded_stays_one(make_app):
    class Slow:
        def __json__(self):
            raise SoftTimeLimitExceeded

    with pytest.raises(SoftTimeLimitExceeded):
        make_app().backend.store_result("slow", Slow(), "PROGRESS")


@pytest.mark.skipif(not hasattr(Backend, "prepare_compression"), reason="new in Celery 5.7")
@pytest.mark.parametrize("method", sorted(compression.encoders()))
def test_each_compression_shrinks_what_is_stored(make_app, client, kubemq_prefix, method):
    make_app(result_compression=method).backend.mark_as_done("t", "a" * 100_000)
    assert make_app().AsyncResult("t").get(timeout=10) == "a" * 100_000
    assert len(client.peek(f"{kubemq_prefix}t")[0].body) < 2000


def test_content_that_is_not_accepted_is_not_decoded(make_app):
    make_app(result_serializer="pickle").backend.mark_as_done("t", 1)
    with pytest.raises(ContentDisallowed):
        make_app(result_serializer="pickle").AsyncResult("t").get(timeout=10)


def test_json_keeps_rich_types(app, writer):
    value = [datetime.now(timezone.utc), Decimal("1.10"), uuid4(), b"\xff"]
    writer.mark_as_done("t", value)
    assert app.AsyncResult("t").get(timeout=10) == value


def test_extended_results_and_children_are_kept(make_app):
    app = make_app(result_extended=True)
    request = Context(
        task="add", args=[1], kwargs={"y": 2}, hostname="w", retries=3, delivery_info={}
    )
    request.children.append(app.AsyncResult("child"))
    app.backend.mark_as_done("t", 3, request)
    result = make_app().AsyncResult("t")
    assert (result.name, result.args, result.kwargs) == ("add", [1], {"y": 2})
    assert (result.worker, result.retries, result.children) == ("w", 3, ["child"])
    assert isinstance(result.date_done, datetime)


def test_a_group_is_saved_restored_and_deleted(app, make_app):
    def restore():
        other = make_app()
        return other.GroupResult.restore("g", app=other)

    assert restore() is None
    for ids in ("ab", "abc"):
        group = app.GroupResult("g", [app.AsyncResult(each) for each in ids])
        group.save()
        assert restore() == group
    group.delete()
    assert restore() is None


def test_a_result_object_survives_pickling(app, writer):
    writer.mark_as_done("t", 1)
    app.set_current()
    assert pickle.loads(pickle.dumps(app.AsyncResult("t"))).get(timeout=10) == 1


@LARGE_MESSAGES
def test_large_states_replace_each_other(app, writer):
    value = secrets.token_hex(3 * 2**20)
    writer.store_result("t", value[::-1], "PROGRESS")
    writer.mark_as_done("t", value)
    assert app.AsyncResult("t").get(timeout=30) == value


@LARGE_MESSAGES
def test_three_million_accents_are_echoed_with_extended_results(make_app):
    app, text = make_app(result_extended=True), "é" * 3_000_000
    request = Context(task="echo", args=[text], kwargs={}, delivery_info={})
    app.backend.mark_as_done("t", text, request)
    result = make_app().AsyncResult("t")
    assert (result.get(timeout=60), result.args) == (text, [text])


def test_a_result_past_the_limit_is_refused(writer):
    with pytest.raises(EncodeError, match=r"takes \d+ bytes.*max_result_size.*50331648"):
        writer.mark_as_done("t", "x" * 48 * 2**20)


def test_a_failure_past_the_limit_is_still_a_failure(app, make_app):
    make_app({"max_result_size": 2000}).backend.mark_as_failure("t", KeyError("x" * 3000))
    result = app.AsyncResult("t")
    assert result.state == states.FAILURE
    assert "max_result_size" in str(result.result)


@pytest.mark.kubemq(only="fake")
def test_a_refusal_by_the_server_is_raised(writer, kubemq_broker):
    kubemq_broker.refuse_sends()
    with pytest.raises(EncodeError, match=r"was not stored\. KubeMQ refused"):
        writer.mark_as_done("t", 1)


@pytest.mark.kubemq(max_message_bytes=2**21)
def test_a_result_that_is_stored_can_be_read_however_near_the_server_s_limit(app, writer):
    outcomes = set()
    for size in range(2**21 - 1600, 2**21, 200):
        try:
            writer.mark_as_done(str(size), "x" * size)
        except EncodeError as error:
            outcomes.add("refused")
            assert str(2**21) in str(error)
        else:
            outcomes.add("stored")
            assert len(app.AsyncResult(str(size)).result) == size
    assert outcomes == {"stored", "refused"}
