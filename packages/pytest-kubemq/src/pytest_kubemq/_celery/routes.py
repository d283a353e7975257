"""The queues to which an app's tasks can go."""

from typing import Any

from celery.app.routes import MapRoute
from kombu import Queue


def known_queues(app: Any) -> list[str]:
    """Name those that the app declares, has sent to, or has in its routes or on its tasks.

    What a router function or a caller chooses is known only once a task is sent.
    """
    queues = app.amqp.queues
    tables = [each for each in app.amqp.routes if isinstance(each, MapRoute)]
    routes = [route for each in tables for route in (*each.map.values(), *each.patterns.values())]
    named = [route if isinstance(route, str) else dict(route).get("queue") for route in routes]
    named += [getattr(task, "queue", None) for task in app.tasks.values()]
    for queue in filter(None, [app.conf.task_default_queue, *named]):
        if isinstance(queue, Queue):
            queues.setdefault(queue.name, queue)
        elif queues.create_missing:
            queues[queue]  # Looking it up declares it.
    return list(queues)
