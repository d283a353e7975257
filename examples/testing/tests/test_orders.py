import pytest

pytest.importorskip("pytest_django")

from orders import tasks


# The worker has its own database connection, so it sees only what has been committed.
@pytest.mark.django_db(transaction=True)
@pytest.mark.kubemq(only="fake")
def test_an_unpaid_order_is_cancelled_after_a_week(kubemq_broker, kubemq_celery_worker):
    order = tasks.open_order()

    kubemq_broker.advance(6 * 86400)
    order.refresh_from_db()
    assert order.status == "unpaid"

    kubemq_broker.advance(86400)
    order.refresh_from_db()
    assert order.status == "cancelled"
