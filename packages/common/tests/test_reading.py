"""Peeking and reading with no knowledge of a channel's depth."""

import pytest

from kubemq_celery_common import Refused
from kubemq_celery_common.client import Client
from kubemq_celery_common.formats import Format
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reading import Peeker, is_pad
from kubemq_celery_common.settings import Settings


def test_a_peek_for_more_than_there_is_is_filled_with_pads(client, channel):
    client.send(Message(channel, b"only"))
    peeker = Peeker(client, channel)
    first, *rest = peeker.peek(5)
    assert first.body == b"only" and all(map(is_pad, rest))
    assert [peeker.number_of(each) for each in (first, *rest)] == [0, 1, 2, 3, 4]


@pytest.mark.kubemq(max_number_of_messages=10)
def test_a_peek_shrinks_to_the_server_s_limit(client, channel):
    client.send_batch(Message(channel, b"x") for _ in range(50))
    assert 5 < len(Peeker(client, channel).peek(50)) <= 10


def test_a_peek_shrinks_until_its_answer_fits(kubemq_url, channel):
    client = Client(Settings.read(kubemq_url, {"max_receive_size": 250_000}))
    client.send_batch(Message(channel, b"x" * 100_000) for _ in range(8))
    assert len(Peeker(client, channel).peek(8)) == 2


def test_a_format_reads_older_versions_and_refuses_newer_ones():
    def version(metadata):
        return Format("kind", 2).version_of(Message("channel", b"", metadata=metadata))

    assert list(map(version, ["kind/1", "kind/2", "other/3", "kind/x", ""])) == [1, 2, 0, 0, 0]
    with pytest.raises(Refused, match="newer format, 'kind/3'"):
        version("kind/3")
