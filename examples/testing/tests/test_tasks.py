import pytest
from shop import tasks


@pytest.mark.parametrize("items", range(20))
def test_a_worker_totals_an_order(kubemq_celery_worker, items):
    assert tasks.total.delay([5] * items).get(timeout=30) == 5 * items


@pytest.mark.kubemq(only="fake")
def test_an_order_schedules_a_reminder(kubemq_broker, kubemq_celery_app):
    tasks.place_order("A-17", [3, 4])

    total, reminder = kubemq_broker.tasks()
    assert (total.name, total.args, total.eta) == ("shop.tasks.total", ([3, 4],), None)
    assert (reminder.name, reminder.kwargs) == ("shop.tasks.remind", {"order_id": "A-17"})
    assert reminder.eta is not None


def test_a_routed_task_is_served(kubemq_celery_worker):
    assert "A-17" in tasks.remind.delay("A-17").get(timeout=30)


@pytest.mark.kubemq(only="fake")
def test_the_reminder_waits_three_days(kubemq_broker, kubemq_celery_app, kubemq_celery_worker):
    tasks.place_order("A-17", [3, 4])
    (reminder,) = kubemq_broker.tasks(queue="mail")
    result = kubemq_celery_app.AsyncResult(reminder.id)

    kubemq_broker.advance(2 * 86400)
    assert not result.ready()
    kubemq_broker.advance(86400)
    assert result.result == "Order A-17 is waiting for payment"


@pytest.mark.kubemq(only="fake")
def test_a_late_statement_is_read_at_the_third_try(kubemq_broker, kubemq_celery_worker, tmp_path):
    statement = tmp_path / "statement"
    result = tasks.read_statement.delay(str(statement))

    kubemq_broker.advance(600)
    statement.write_text("paid")
    kubemq_broker.advance(600)

    assert result.result == "paid"
    assert [task.retries for task in kubemq_broker.tasks(tasks.read_statement)] == [0, 1, 2]
