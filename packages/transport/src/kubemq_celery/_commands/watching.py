"""``celery kubemq repair --watch``: a repair after each start of the server."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from kubemq_celery_common import AuthenticationFailed, ConnectionFailed

from .._upkeep.repair import repair
from .connecting import connect

_PING_EVERY = 0.5


def watch(
    app: Any, store: Path, report: Callable[[int], None], warn: Callable[[str], None]
) -> NoReturn:
    repaired, was_up = None, True
    while True:
        try:
            client = connect(app).client
            if (server := client.ping()) != repaired:
                report(repair(client, store))
                repaired = server
            was_up = True
        except AuthenticationFailed:
            raise
        except ConnectionFailed as error:
            if was_up:
                warn(f"Waiting for the server. {error}")
            repaired, was_up = None, False
        time.sleep(_PING_EVERY)
