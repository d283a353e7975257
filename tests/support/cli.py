"""``python -m celery``, except that a command does not pay for loading Flower or the AMQP shell."""

import atexit
import gc
import os
import runpy
import signal
import sys
import types

if "flower" not in sys.argv:
    sys.modules["flower.command"] = None
if "PYTEST_CURRENT_TEST" in os.environ:
    sys.modules["click_repl"] = types.SimpleNamespace(register_repl=lambda group: None)
    # Collecting garbage is a fifth of a short process's work. Benchmarks pay it, as users do.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # A shell that runs the tests in the background has them ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def main():
    runpy.run_module("celery", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
