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


def test_a_url_with_a_namespace_keeps_its_port(kubemq_url):
    with Connection(f"{kubemq_url}/Production/", port=1).clone() as connection:
        assert connection.as_uri() == f"{kubemq_url}/production"
        assert connection.connect()


def test_a_failover_keeps_the_namespace():
    connection = Connection("kubemq://first:1/prod;kubemq://second:2/prod")
    connection.maybe_switch_next()
    assert connection.clone().as_uri() == "kubemq://second:2/prod"


def test_a_failover_list_must_have_one_namespace():
    urls = "kubemq://first:1/prod;kubemq://second:2"
    with pytest.raises(ConfigurationError, match="same namespace"):
        Connection(urls).as_uri()
    assert Connection(urls, transport_options={"namespace": "prod"}).as_uri().endswith("/prod")


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("global_keyprefix", {"transport_options": {" Global_KeyPrefix": "prod:"}}),
        ("queue_name_prefix", {"transport_options": {"queue_name_prefix": "prod-"}}),
        ("broker_vhost", {"virtual_host": "prod"}),
    ],
)
def test_another_brokers_way_to_keep_deployments_apart_needs_a_namespace(kubemq_url, name, given):
    with pytest.raises(ConfigurationError, match=f"{name} 'prod.*kubemq://HOST:PORT/NAMESPACE"):
        Connection(kubemq_url, **given).connect()
    with Connection(f"{kubemq_url}/prod", **given) as connection:
        assert connection.connect()


@pytest.mark.kubemq(token="second")
def test_a_password_that_is_a_function_is_called_each_time(kubemq_url):
    tokens = ["first"]
    with Connection(kubemq_url, password=lambda: tokens[-1]).clone() as connection:
        assert connection.as_uri(include_password=True).startswith("kubemq://:first@")
        tokens.append("second")
        connection.Producer().publish("hello", routing_key="queue")


def test_a_password_that_is_a_function_is_called_with_a_bare_host():
    connection = Connection("host", port=2, transport="kubemq", password=lambda: "token")
    assert connection.clone().as_uri(include_password=True) == "kubemq://:token@host:2"


@pytest.mark.parametrize("option", ["auth_token", "auth_token_file"])
def test_a_url_with_its_password_can_be_used_with_the_same_options(option, tmp_path):
    (path := tmp_path / "token").write_text("secret")
    options = {option: str(path) if option.endswith("file") else path.read_text}
    url = Connection("kubemq://host/prod", transport_options=options).as_uri(include_password=True)
    path.write_text("rotated")
    assert Connection(url, transport_options=options).transport._settings.token() == "rotated"
