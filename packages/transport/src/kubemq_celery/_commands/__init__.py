"""``celery kubemq``: commands for operators.

Celery imports this for every command that it runs, so gRPC is loaded only when one of ours is.
"""

import contextlib
import json
import threading
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .cli import clear_errors, current_app, json_option, queues_option, service, split, visiting
from .output import printable, show, warn
from .tasks import dead_letters, scheduled, waiting

if TYPE_CHECKING:
    from .._store.readers import Visitor

#: Seconds between two tables of ``queues --watch``.
_REFRESH = 2


@click.group(commands=[waiting, scheduled, dead_letters])
def kubemq() -> None:
    """Look after a KubeMQ broker."""
    # A worker does this first. It sets Django up, and imports the tasks with their routes.
    try:
        current_app().loader.init_worker()
        current_app().finalize()
    except Exception as error:  # It runs the project's own code.
        problem = printable(f"{type(error).__name__}: {error}")
        raise click.ClickException(f"Cannot load the app as a worker would: {problem}") from error


@kubemq.command()
@queues_option
@json_option
@click.pass_context
def doctor(context: click.Context, names: str | None, as_json: bool) -> None:
    """Check the connection, the settings and the queues.

    Exits with 1 if a check fails. Warnings leave the status at 0.
    """
    from .doctor import examine

    findings = examine(current_app(), split(names))
    if as_json:
        click.echo(json.dumps([finding._asdict() for finding in findings], indent=2))
    for finding in () if as_json else findings:
        click.echo(f"{finding.status:<8} {finding.check:<11} {printable(finding.detail)}")
        if finding.remedy:
            click.echo(f"{'':<21}{finding.remedy}")
    context.exit(any(finding.status == "failed" for finding in findings))


@kubemq.command()
@queues_option
@click.option("--watch", is_flag=True, help="Keep the table up to date until interrupted.")
@json_option
def queues(names: str | None, watch: bool, as_json: bool) -> None:
    """Show each queue's tasks, consumers and oldest task."""
    from .._store import counts
    from .connecting import known_queues

    with visiting() as visitor, contextlib.suppress(KeyboardInterrupt):
        while True:
            fleet, dead = counts.reports(visitor.claims.member), counts.origins(visitor)
            chosen = split(names) or known_queues(current_app(), visitor.server)
            rows = counts.count(visitor, chosen, fleet, dead)
            if watch and not as_json:
                click.clear()
            show((row._asdict() for row in rows), as_json, empty="No queues.")
            if dead[None]:
                warn(f"There are {dead[None]} more dead letters, which are not counted by queue.")
            if not watch:
                return
            time.sleep(_REFRESH)


@kubemq.command()
@click.option("--once", is_flag=True, help="Do what is due, and exit.")
def upkeep(once: bool) -> None:
    """Move scheduled tasks, recover dead workers' tasks and renew old ones, as a worker does."""
    from .tending import tend_once, tending
    from .watching import watch

    if once:
        with visiting() as visitor:
            return tend_once(current_app(), visitor)
    with service():
        watch(current_app(), partial(tending, current_app()))


@kubemq.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=9809, show_default=True)
@queues_option
def metrics(host: str, port: int, names: str | None) -> None:
    """Serve Prometheus metrics of the queues, the workers and the server."""
    try:
        from prometheus_client import start_http_server
    except ImportError:
        raise click.ClickException(
            "This needs the 'metrics' extra, for prometheus_client"
        ) from None
    from .metrics import registry_for

    with service():
        registry = registry_for(current_app(), split(names))
        try:
            http, _ = start_http_server(port, host.strip(), registry)
        except OSError as error:
            raise click.ClickException(f"Cannot listen on {host!r}, port {port}: {error}") from None
        warn(f"Serving /metrics on {host.strip()}, port {http.server_port}.")
        threading.Event().wait()


@kubemq.command()
@click.option("--to", "url", metavar="URL", help="Any broker. By default, the app's own.")
@click.option("--to-namespace", metavar="NAME", help="By default the app's; '' for none.")
@click.option("--from-namespace", metavar="NAME", help="By default the app's; '' for none.")
@queues_option
@json_option
def move(
    url: str | None,
    to_namespace: str | None,
    from_namespace: str | None,
    names: str | None,
    as_json: bool,
) -> None:
    """Move waiting and scheduled tasks to another broker or namespace."""
    from .connecting import known_queues
    from .moving import move

    with visiting(from_namespace) as visitor:
        chosen = split(names) or known_queues(current_app(), visitor.server)
        moved = move(current_app(), visitor, chosen, url and url.strip(), to_namespace)
        show((each._asdict() for each in moved), as_json, "No queues.")


@kubemq.command()
@click.option(
    "--store",
    required=True,
    metavar="DIR",
    help="The server's store folder, or the host's folder within it. It is only read.",
)
@click.option("--watch", is_flag=True, help="Keep running, and repair after each restart.")
@json_option
def repair(store: str, watch: bool, as_json: bool) -> None:
    """Remove the dead readers that a crash of the server has left. Nothing is delivered twice."""
    from .._maintenance.repair import client_files, repair
    from .._store.counts import stranded
    from . import watching
    from .connecting import other_namespaces

    def mend(visitor: "Visitor") -> contextlib.AbstractContextManager[None]:
        views = [visitor.server, *other_namespaces(visitor.server)]
        hidden = sum(stranded(each, each.known()).total() for each in views)
        evicted = repair(visitor.server.client, folder)
        result = {"freed": hidden if evicted else 0, "evicted": evicted}
        click.echo(json.dumps(result) if as_json else f"Freed {result['freed']} task(s).")
        return contextlib.nullcontext()

    folder = Path(store.strip()).expanduser()
    with clear_errors():
        # A watcher may start before a new server has written anything.
        if not (watch and folder.is_dir()):
            client_files(folder)
        if watch:
            watching.watch(current_app(), mend)
    with visiting() as visitor:
        mend(visitor)
