"""What a short-lived process does, such as a liveness probe."""

import celery.app.amqp
import celery.app.control

import kubemq_celery.transport  # noqa: F401


def publish_and_ping(config):
    app = celery.Celery(changes=config)
    app.send_task("add", [1, 2])
    assert app.control.ping(limit=1, timeout=30)
