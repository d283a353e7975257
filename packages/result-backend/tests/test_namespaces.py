import pytest
from celery import states

from kubemq_celery_common import ConfigurationError


@pytest.fixture
def apps(make_app):
    """Two namespaces, and none. Only a notice can wake their waiters."""
    return [make_app({"namespace": name, "peek_timeout": 3600}) for name in ("a", "b", None)]


def test_namespaces_see_none_of_each_other_s_results_or_groups(apps):
    for number, app in enumerate(apps):
        assert app.AsyncResult("t").state == states.PENDING
        assert app.GroupResult.restore("g", app=app) is None
        app.backend.mark_as_done("t", str(number) * 50_000)
        app.GroupResult("g", [app.AsyncResult(str(number))]).save()
    apps[0].AsyncResult("t").forget()
    assert [app.AsyncResult("t").result for app in apps] == [None, "1" * 50_000, "2" * 50_000]
    assert [app.GroupResult.restore("g", app=app)[0].id for app in apps] == ["0", "1", "2"]


def test_namespaces_hear_none_of_each_other_s_notices(apps, start_waiting):
    waiters = [start_waiting(app.AsyncResult("t").get) for app in apps]
    for number, app in enumerate(apps):
        app.backend.mark_as_done("t", number)
    assert [waiter.result(30) for waiter in waiters] == [0, 1, 2]


def test_namespaces_count_their_own_members_of_a_chord(apps, report, bodies):
    for number, app in enumerate(apps):
        app.backend.apply_chord(("g", []), None)
        app.backend.set_chord_size("g", 2)
        report(app, number % 2, number)
    assert bodies == []
    for number, app in enumerate(apps):
        report(app, 1 - number % 2, number)
    assert bodies == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize(
    ("config", "own", "start"),
    [
        ({"broker": "kubemq://"}, None, "ns.prod."),
        ({"broker": "kubemq://a;kubemq://b"}, " ", "ns.prod."),
        ({"broker": ["KubeMQ://a", "KubeMQ://b"]}, None, "ns.prod."),
        ({"broker": "a", "broker_transport": "kubemq"}, None, "ns.prod."),
        ({"broker": "kubemq://"}, "own", "ns.own."),
        ({"broker": "amqp://"}, None, ""),
    ],
)
def test_the_namespace_of_a_kubemq_broker_is_the_default(
    make_app, own_channels, kubemq_prefix, config, own, start
):
    options = {"Namespace": " Prod ", "max_batch_size": 5}
    app = make_app({"namespace": own}, broker_transport_options=options, **config)
    app.backend.mark_as_done("t", 1)
    assert own_channels() == [f"{start}{kubemq_prefix}t"]


def test_a_bad_namespace_of_the_broker_is_refused(make_app):
    app = make_app(broker="kubemq://", broker_transport_options={"namespace": "a.b"})
    with pytest.raises(ConfigurationError, match="'namespace' must be"):
        app.backend.get_state("t")


def test_a_key_prefix_is_refused_unless_there_is_a_namespace(make_app):
    options, apart = {"global_keyprefix": "prod"}, {"namespace": "prod"}
    app = make_app(options, broker="kubemq://", broker_transport_options=apart)
    assert app.backend.get_state("t") == states.PENDING
    with pytest.raises(ConfigurationError, match="'prod' does not keep deployments apart"):
        make_app(options, broker="kubemq://").backend.get_state("t")
