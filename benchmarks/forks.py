"""How many children fail that are forked while four threads make calls without a pause.

KUBEMQ_SERVER_BIN=/path/to/kubemq python -m benchmarks.forks
"""

import contextlib
import os
import signal
import sys
import threading
import warnings
from collections import Counter

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.settings import Settings

from . import servers

FORKS, AT_ONCE = 20_000, 5


def keep_calling(client, channel, done):
    while not done.is_set():
        with contextlib.suppress(KubeMQError):
            client.send(Message(channel, b"body"))
            client.start_take(channel, 1, lambda: None).messages()
            client.publish(Message("events", b"body"))


def fork_and_ping(client):
    if not (pid := os.fork()):
        signal.alarm(5)
        try:
            client.ping()
            os._exit(0)
        finally:
            os._exit(1)
    return pid


def main():
    if missing := servers.missing(["kubemq"]):
        sys.exit("\n".join(missing))
    warnings.simplefilter("ignore", DeprecationWarning)
    with servers.kubemq() as url:
        client, done, codes = Client(Settings.read(url, {})), threading.Event(), Counter()
        client.subscribe("events", lambda event: None)
        for number in range(4):
            threading.Thread(target=keep_calling, args=[client, f"q{number}", done]).start()
        try:
            for _ in range(FORKS // AT_ONCE):
                for pid in [fork_and_ping(client) for _ in range(AT_ONCE)]:
                    codes[os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])] += 1
        finally:
            done.set()
    print(f"{FORKS - codes[0]} of {FORKS:,} children failed. Exit codes: {dict(codes)}")


if __name__ == "__main__":
    main()
