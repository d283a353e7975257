"""``python -m celery``, except that only Flower's own command pays for loading Flower."""

import atexit
import gc
import os
import runpy
import sys

if "flower" not in sys.argv:
    sys.modules["flower.command"] = None
if "PYTEST_CURRENT_TEST" in os.environ:
    # Collecting garbage is a fifth of a short process's work. Benchmarks pay it, as users do.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
runpy.run_module("celery", run_name="__main__", alter_sys=True)
