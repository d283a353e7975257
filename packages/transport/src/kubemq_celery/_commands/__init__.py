"""``celery kubemq``: commands for operators.

Celery imports this for every command that it runs, so gRPC is loaded only when one of ours is.
"""

import contextlib
import itertools
import json
import logging
import signal
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from kombu.exceptions import OperationalError

from kubemq_celery_common import KubeMQError

from .output import printable, show

if TYPE_CHECKING:
    from .._store.queues import Queues

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON for scripts.")
_queues_option = click.option(
    "-Q", "--queues", "names", help="Queues, separated by commas. By default, all that are known."
)
_from_option = click.option("--from", "origin", help="Only letters that came from this queue.")
_id_option = click.option("--id", "ids", multiple=True, help="Only this task. May be repeated.")
_limit_option = click.option(
    "--limit", type=click.IntRange(min=0), default=100, show_default=True, help="0 for all."
)


@click.group()
def kubemq() -> None:
    """Look after a KubeMQ broker."""


@kubemq.command()
@_queues_option
@_json_option
@click.pass_context
def doctor(context: click.Context, names: str | None, as_json: bool) -> None:
    """Check the connection, the settings and the queues.

    Exits with 1 if a check fails. Warnings leave the status at 0.
    """
    from .doctor import examine

    findings = examine(context.obj.app, _split(names))
    if as_json:
        click.echo(json.dumps([finding._asdict() for finding in findings], indent=2))
    for finding in () if as_json else findings:
        click.echo(f"{finding.status:<8} {finding.check:<11} {printable(finding.detail)}")
        if finding.remedy:
            click.echo(f"{'':<21}{finding.remedy}")
    context.exit(any(finding.status == "failed" for finding in findings))


@kubemq.command()
@_queues_option
@_json_option
@click.pass_context
def queues(context: click.Context, names: str | None, as_json: bool) -> None:
    """Count the waiting, held, scheduled and dead-lettered tasks of each queue."""
    from .._store.counts import count
    from .connecting import known_queues
    from .letters import Letters

    with _connect(context) as server:
        dead = None
        if server.settings.dead_letter_queue:
            dead = Counter(letter.queue for letter in Letters(server).read())
        rows = count(server, _split(names) or known_queues(context.obj.app, server), dead)
    show(rows, as_json, empty="No queues.")


@kubemq.command()
@click.option("--once", is_flag=True, help="Do what is due, and exit.")
@click.pass_context
def upkeep(context: click.Context, once: bool) -> None:
    """Move scheduled tasks, recover dead workers' tasks and renew old ones, as a worker does."""
    from .tending import tend, tend_once

    if once:
        with _connect(context) as server:
            tend_once(context.obj.app, server)
        return
    with _service():
        tend(context.obj.app, _warn)


@kubemq.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=9809, show_default=True)
@_queues_option
@click.pass_context
def metrics(context: click.Context, host: str, port: int, names: str | None) -> None:
    """Serve Prometheus metrics of the queues, the workers and the server."""
    try:
        from prometheus_client import start_http_server
    except ImportError:
        raise click.ClickException(
            "This needs the 'metrics' extra, for prometheus_client"
        ) from None
    from .metrics import registry_for

    with _service():
        registry = registry_for(context.obj.app, _split(names))
        try:
            http, _ = start_http_server(port, host.strip(), registry)
        except OSError as error:
            raise click.ClickException(f"Cannot listen on {host!r}, port {port}: {error}") from None
        _warn(f"Serving /metrics on {host.strip()}, port {http.server_port}.")
        threading.Event().wait()


@kubemq.command()
@click.option("--to", "url", metavar="URL", help="Any broker. By default, the app's own.")
@click.option("--to-namespace", metavar="NAME", help="By default the app's; '' for none.")
@click.option("--from-namespace", metavar="NAME", help="By default the app's; '' for none.")
@_queues_option
@_json_option
@click.pass_context
def move(
    context: click.Context,
    url: str | None,
    to_namespace: str | None,
    from_namespace: str | None,
    names: str | None,
    as_json: bool,
) -> None:
    """Move waiting and scheduled tasks to another broker or namespace."""
    from .connecting import known_queues
    from .moving import move

    app = context.obj.app
    with _connect(context, from_namespace) as server:
        chosen = _split(names) or known_queues(app, server)
        show(move(app, server, chosen, url and url.strip(), to_namespace), as_json, "No queues.")


@kubemq.group()
def scheduled() -> None:
    """List or cancel the tasks that wait in the broker for their ETA."""


@scheduled.command("list")
@_queues_option
@click.option("--task", "tasks", multiple=True, help="Only tasks of this name. May be repeated.")
@_id_option
@_limit_option
@_json_option
@click.pass_context
def list_scheduled(
    context: click.Context,
    names: str | None,
    tasks: Sequence[str],
    ids: Sequence[str],
    limit: int,
    as_json: bool,
) -> None:
    """Show scheduled tasks, some of the soonest first, and delay none."""
    from .scheduled import Schedule

    with _connect(context) as server:
        rows = Schedule(server, _split(names)).read(_stripped(tasks), _stripped(ids))
        show(itertools.islice(rows, limit or None), as_json, empty="No scheduled tasks.")
        if not as_json and next(rows, None):
            _warn("There are more. To list all, give --limit 0.")


@scheduled.command()
@click.option("--id", "ids", multiple=True, help="The task. May be repeated.", required=True)
@click.argument("more", nargs=-1, metavar="[ID]...")
@_queues_option
@_json_option
@click.pass_context
def cancel(
    context: click.Context,
    ids: Sequence[str],
    more: Sequence[str],
    names: str | None,
    as_json: bool,
) -> None:
    """Remove scheduled tasks, and mark them REVOKED. Exits with 1 if one is not found."""
    from .scheduled import Schedule

    wanted = _stripped([*ids, *more])
    with _connect(context) as server:
        found = Schedule(server, _split(names)).cancel(context.obj.app, wanted, _warn)
    missing = sorted(wanted - found)
    if as_json:
        click.echo(json.dumps({"cancelled": sorted(found), "not_found": missing}))
    else:
        click.echo(f"{len(found)} cancelled.")
        for each in missing:
            _warn(f"{each} is not scheduled. If it is due, or within 12 s of that, revoke it.")
    context.exit(bool(missing))


@kubemq.command()
@click.option(
    "--store",
    required=True,
    metavar="DIR",
    help="The server's store folder, or the host's folder within it. It is only read.",
)
@click.option("--watch", is_flag=True, help="Keep running, and repair after each restart.")
@_json_option
@click.pass_context
def repair(context: click.Context, store: str, watch: bool, as_json: bool) -> None:
    """Free the tasks that a crash of the server has stranded. Nothing is delivered twice."""
    from .._upkeep.repair import client_files, repair
    from . import watching

    def mend(server: "Queues", *_: object) -> contextlib.AbstractContextManager[None]:
        evicted = repair(server.client, folder)
        text = f"Evicted {evicted} dead reader(s)."
        click.echo(json.dumps({"evicted": evicted}) if as_json else text)
        return contextlib.nullcontext()

    folder = Path(store.strip()).expanduser()
    with _clear_errors():
        # A watcher may start before a new server has written anything.
        if not (watch and folder.is_dir()):
            client_files(folder)
        if watch:
            watching.watch(context.obj.app, mend, _warn)
    with _connect(context) as server:
        mend(server)


@kubemq.group("dead-letters")
def dead_letters() -> None:
    """List, requeue or purge the dead-letter queue."""


@dead_letters.command("list")
@_from_option
@_id_option
@_limit_option
@_json_option
@click.pass_context
def list_letters(
    context: click.Context, origin: str | None, ids: Sequence[str], limit: int, as_json: bool
) -> None:
    """Show dead letters, oldest first, and leave them in place."""
    from .letters import Letters, with_errors

    with _connect(context) as server:
        rows = Letters(server, origin, ids).read()[: limit or None]
    show(with_errors(context.obj.app, rows, _warn), as_json, empty="No dead letters.")


@dead_letters.command()
@_from_option
@_id_option
@_json_option
@click.pass_context
def requeue(context: click.Context, origin: str | None, ids: Sequence[str], as_json: bool) -> None:
    """Send dead letters back where they came from. It is safe to interrupt."""
    _clear(context, origin, ids, as_json, requeue=True)


@dead_letters.command()
@_from_option
@_id_option
@_json_option
@click.option("-f", "--force", is_flag=True, help="Do not ask for confirmation.")
@click.pass_context
def purge(
    context: click.Context, origin: str | None, ids: Sequence[str], as_json: bool, force: bool
) -> None:
    """Delete dead letters for good."""
    if not force:
        click.confirm("Delete these dead letters for good?", abort=True, err=True)
    _clear(context, origin, ids, as_json, requeue=False)


def _clear(
    context: click.Context, origin: str | None, ids: Sequence[str], as_json: bool, requeue: bool
) -> None:
    from .letters import Letters

    def report(done: int, total: int) -> None:
        _warn(f"{done} of {total} examined")

    with _connect(context) as server:
        cleared, left = Letters(server, origin, ids).clear(requeue, report)
    verb = "requeued" if requeue else "purged"
    text = f"{cleared} {verb}, {left} left."
    click.echo(json.dumps({verb: cleared, "left": left}) if as_json else text)


@contextlib.contextmanager
def _connect(context: click.Context, namespace: str | None = None) -> Iterator["Queues"]:
    from .connecting import connect

    with _clear_errors():
        yield connect(context.obj.app, namespace)


@contextlib.contextmanager
def _clear_errors() -> Iterator[None]:
    try:
        yield
    except (KubeMQError, OperationalError) as error:
        raise click.ClickException(printable(error)) from error


@contextlib.contextmanager
def _service() -> Iterator[None]:
    """Log what happens, and end quietly when told to stop."""
    logging.basicConfig(format="[%(asctime)s: %(levelname)s] %(message)s")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _clear_errors(), contextlib.suppress(KeyboardInterrupt):
        yield


def _warn(text: str) -> None:
    click.echo(printable(text), err=True)


def _stripped(texts: Iterable[str]) -> set[str]:
    return {each.strip() for each in texts}


def _split(names: str | None) -> list[str]:
    return [name.strip() for name in (names or "").split(",") if name.strip()]
