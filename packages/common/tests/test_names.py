import random
import re

import pytest

from kubemq_celery_common import sanitize_queue_name
from kubemq_celery_common.names import channel_name, client_id, in_namespace

VALID = re.compile(r"[a-zA-Z0-9_-]+(\.[a-zA-Z0-9_-]+)*")


def random_names(alphabet):
    rng = random.Random(1)
    lengths = [1, 2, 3, 8, 245, 246, 247, 400]
    return {"".join(rng.choices(alphabet, k=rng.choice(lengths))) for _ in range(3000)}


@pytest.mark.parametrize(
    ("name", "channel"),
    [
        ("celery", "celery"),
        ("celery@worker1.celery.pidbox", "celery.worker1.celery.pidbox"),
        ("reply/celery/pidbox", "reply.celery.pidbox"),
        ("a#b\x06c", "a.b.c"),
        ("my queue", "my_queue"),
        ("..a...b..", "a.b"),
        ("x" * 246, "x" * 246),
        ("emails:high", "emails_high--6a100f8a1be3f0e26c8eabcf"),
    ],
)
def test_names_map_as_stored_messages_expect(name, channel):
    assert sanitize_queue_name(name) == channel


def test_any_name_gives_a_valid_channel_that_maps_to_itself():
    for name in random_names("aZ0._-@/# \x06:*>;\t\0ёж😀\udc80"):
        channel = sanitize_queue_name(name)
        assert VALID.fullmatch(channel) and len(channel) <= 246
        assert sanitize_queue_name(channel) == channel


def test_names_without_separators_stay_distinct():
    names = random_names("aA_-:*ёж")
    assert len(set(map(sanitize_queue_name, names))) == len(names)


def test_no_two_texts_share_a_strict_channel():
    texts = random_names("a._@/ :ж") | {""}
    texts |= set(map(channel_name, texts))
    channels = set(map(channel_name, texts))
    assert len(channels) == len(texts)
    assert all(VALID.fullmatch(each) and len(each) <= 246 for each in channels)


def test_no_two_namespaces_share_a_channel():
    channels = set(map(channel_name, random_names("ab._ж")))
    names = {in_namespace(space, each) for space in ("a", "a_", "b" * 64) for each in channels}
    assert len(names) == 3 * len(channels)
    assert all(VALID.fullmatch(each) and len(each) <= 246 for each in names)
    assert (in_namespace("", "celery"), in_namespace("a", "celery")) == ("celery", "ns.a.celery")


def test_an_empty_name_is_refused():
    with pytest.raises(ValueError, match="empty"):
        sanitize_queue_name("")


def test_client_ids_have_the_prefix_the_role_and_eight_hex_digits():
    assert re.fullmatch(r"shop-queues-[0-9a-f]{8}", client_id("shop", "queues"))
    assert client_id("shop", "pubsub") == client_id("shop", "pubsub")  # Each costs the server.
