"""``python -m celery``, except that only Flower's own command pays for loading Flower."""

import runpy
import sys

if "flower" not in sys.argv:
    sys.modules["flower.command"] = None
runpy.run_module("celery", run_name="__main__", alter_sys=True)
