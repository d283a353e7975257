"""``celery kubemq``: commands for operators.

Celery imports this for every command that it runs, so gRPC is loaded only when one of ours is.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kubemq_celery_common import KubeMQError

if TYPE_CHECKING:
    from .._store.queues import Queues

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON for scripts.")
_queues_option = click.option(
    "-Q", "--queues", "names", help="Queues, separated by commas. By default, all that are known."
)
_from_option = click.option("--from", "origin", help="Only letters that came from this queue.")
_id_option = click.option("--id", "ids", multiple=True, help="Only this task. May be repeated.")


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
        click.echo(f"{finding.status:<8} {finding.check:<11} {finding.detail}")
        if finding.remedy:
            click.echo(f"{'':<21}{finding.remedy}")
    context.exit(any(finding.status == "failed" for finding in findings))


@kubemq.command()
@_queues_option
@_json_option
@click.pass_context
def queues(context: click.Context, names: str | None, as_json: bool) -> None:
    """Count the waiting, held, scheduled and dead-lettered tasks of each queue."""
    from .census import count, known_queues

    with _connect(context) as server:
        rows = count(server, _split(names) or known_queues(context.obj.app, server))
    _show([row._asdict() for row in rows], as_json, empty="No queues.")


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

    def report(evicted: int) -> None:
        text = f"Evicted {evicted} dead reader(s)."
        click.echo(json.dumps({"evicted": evicted}) if as_json else text)

    folder = Path(store.strip()).expanduser()
    with _clear_errors():
        # A watcher may start before a new server has written anything.
        if not (watch and folder.is_dir()):
            client_files(folder)
        if watch:
            watching.watch(context.obj.app, folder, report, lambda text: click.echo(text, err=True))
    with _connect(context) as server:
        report(repair(server.client, folder))


@kubemq.group("dead-letters")
def dead_letters() -> None:
    """List, requeue or purge the dead-letter queue."""


@dead_letters.command("list")
@_from_option
@_id_option
@click.option("--limit", type=click.IntRange(min=1), default=100, show_default=True)
@_json_option
@click.pass_context
def list_letters(
    context: click.Context, origin: str | None, ids: Sequence[str], limit: int, as_json: bool
) -> None:
    """Show dead letters, oldest first, and leave them in place."""
    from .letters import Letters

    with _connect(context) as server:
        rows = Letters(server, origin, ids).read()[:limit]
    _show([row._asdict() for row in rows], as_json, empty="No dead letters.")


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
        click.echo(f"{done} of {total} examined", err=True)

    with _connect(context) as server:
        cleared, left = Letters(server, origin, ids).clear(requeue, report)
    verb = "requeued" if requeue else "purged"
    text = f"{cleared} {verb}, {left} left."
    click.echo(json.dumps({verb: cleared, "left": left}) if as_json else text)


@contextlib.contextmanager
def _connect(context: click.Context) -> Iterator["Queues"]:
    from .connecting import connect

    with _clear_errors():
        yield connect(context.obj.app)


@contextlib.contextmanager
def _clear_errors() -> Iterator[None]:
    try:
        yield
    except KubeMQError as error:
        raise click.ClickException(str(error)) from error


def _split(names: str | None) -> list[str]:
    return [name.strip() for name in (names or "").split(",") if name.strip()]


def _show(rows: list[dict[str, Any]], as_json: bool, empty: str) -> None:
    if as_json or not rows:
        click.echo(json.dumps(rows, indent=2) if as_json else empty)
        return
    lines = [[key.replace("_", " ").upper() for key in rows[0]]]
    lines += [["-" if value is None else str(value) for value in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
