"""URLs and options as Kombu passes them on."""

import pytest
from kombu import Connection, Exchange, Queue

import kubemq_celery  # noqa: F401
from kubemq_celery_common import ConfigurationError, KubeMQWarning, Refused
from kubemq_celery_common.errors import warn_once


@pytest.fixture(autouse=True)
def forget_warnings():
    warn_once.cache_clear()


@pytest.mark.parametrize("form", ["KUBEMQ://{}", " kubemq://{}/ ", "KubeMQ://:t%40k@{}//"])
def test_urls_as_people_type_them_connect(kubemq_address, form):
    with Connection(form.format(kubemq_address)).clone() as connection:
        assert connection.connect()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("kubemq://:token@[::1]", "kubemq://:**@[::1]:50000"),
        ("KUBEMQ+TLS://Host:1", "kubemq+tls://host:1"),
    ],
)
def test_a_url_is_shown_whole_but_for_its_token(url, shown):
    assert Connection(url).clone().as_uri() == shown


def test_clones_after_a_failover_keep_tls_and_the_token():
    connection = Connection("kubemq+tls://:one@first:1;kubemq+tls://:t%2Fwo@[::1]:2")
    connection.maybe_switch_next()
    assert connection.clone().clone().as_uri(True) == "kubemq+tls://:t%2Fwo@[::1]:2"


def test_options_that_mean_nothing_here_say_so(kubemq_url):
    with pytest.warns(KubeMQWarning, match="'wait_timeout' has no effect"):
        Connection(kubemq_url, transport_options={"wait_timeout": 1, "max_retries": 1}).connect()


def test_declarations_that_cannot_be_honoured_are_named(kubemq_url):
    with Connection(kubemq_url) as connection:
        with pytest.raises(Refused, match="'headers'"):
            Exchange("exchange", "headers")(connection).declare()
        with pytest.raises(ConfigurationError, match="x-max-priority"):
            Queue("queue", queue_arguments={"x-max-priority": "high"})(connection).declare()
        with pytest.warns(KubeMQWarning, match="x-max-length"):
            Queue("queue", max_length=5)(connection).declare()


def test_names_that_share_a_channel_get_a_warning(kubemq_url, kubemq_prefix):
    with Connection(kubemq_url) as connection:
        connection.Producer().publish(1, routing_key=f"{kubemq_prefix}a@b")
        with pytest.warns(KubeMQWarning, match="are one queue"):
            connection.Producer().publish(1, routing_key=f"{kubemq_prefix}a/b")
