"""A pytest plugin that sets the backend's layout, for which Celery's suite has no variable."""

import os

from celery.contrib.testing.app import DEFAULT_TEST_CONFIG

if "kubemq" in os.environ["TEST_BACKEND"]:
    DEFAULT_TEST_CONFIG["result_backend_transport_options"] = {
        "result_layout": os.environ["TEST_RESULT_LAYOUT"]
    }
