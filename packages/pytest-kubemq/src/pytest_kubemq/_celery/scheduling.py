"""Running the transport's own scheduler, which a worker would do only as real time passes."""

import dataclasses
import importlib
from collections.abc import Sequence
from typing import Any


def run_scheduler(apps: Sequence[Any], namespace: str) -> None:
    """Move on each scheduled task of a namespace whose time has come, with or without a worker.

    It uses the options of an app in that namespace. If there is none, the tasks came from another
    process, and any app's options will do to reach the broker.
    """
    settings = [app.connection_for_write().transport._settings for app in apps]
    chosen = next((each for each in settings if each.namespace == namespace), settings[0])
    # The plugin also works without the transport, so it cannot import that by name.
    scheduler = importlib.import_module("kubemq_celery._maintenance.scheduler")
    scheduler.move_what_is_due(dataclasses.replace(chosen, namespace=namespace))
