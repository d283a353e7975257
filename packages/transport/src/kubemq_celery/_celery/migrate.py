"""Sending the tasks of ``celery migrate`` to where the app's workers look.

That command connects with its two URLs alone. It would put tasks outside the app's namespace, and
report success.
"""

from typing import Any

import click

from kubemq_celery_common import ConfigurationError
from kubemq_celery_common.settings import option_in
from kubemq_celery_common.url import parse_url

from .._model.settings import is_kubemq


def default_namespace(connection: Any) -> str:
    """Return the app's namespace for a connection of that command, and nothing for any other."""
    context = click.get_current_context(silent=True)
    if not context or getattr(context.command.callback, "__module__", "") != "celery.bin.migrate":
        return ""
    urls = [context.params["source"], context.params["destination"]]
    if not any(connection.hostname in (url, url.partition("+")[2]) for url in urls):
        return ""  # The app has made this one itself.
    own = context.obj.app.connection_for_write()
    namespace = option_in(own.transport_options, "namespace").lower()
    # The app may still have the broker that its tasks are leaving.
    if is_kubemq(own.transport_cls) and "://" in own.hostname:
        namespace = namespace or parse_url(own.hostname).namespace

    places = [parse_url(url) for url in urls if is_kubemq(url)]
    if len({(each.host, each.port, each.namespace or namespace) for each in places}) < len(places):
        raise ConfigurationError(
            "The source and the destination are the same, as a URL with no namespace gets the "
            "app's. To bring tasks into a namespace, use `celery kubemq move --from-namespace ''`."
        )
    return namespace
