"""``celery kubemq waiting``, ``scheduled`` and ``dead-letters``, which all select tasks alike."""

import contextlib
import functools
import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from .cli import current_app, json_option, split, visiting
from .output import show, warn

if TYPE_CHECKING:
    from .actions import Actions
    from .selection import Selection, Selector, Shelf
    from .summary import Task

Command = Callable[..., None]

_force_option = click.option("-f", "--force", is_flag=True, help="Do not ask for confirmation.")
_NOT_FOUND = {
    "waiting": "{} is not waiting. It may be scheduled, or with a worker.",
    "scheduled": "{} is not scheduled. If it is due, or within 12 s of that, revoke it.",
    "dead": "{} is not a dead letter.",
}


@dataclass
class _Job:
    shelf: "Shelf"
    selector: "Selector"
    selection: "Selection"
    actions: "Actions"
    as_json: bool


def _selecting(shelf: "Shelf", limit: int = 0) -> Callable[[Command], Command]:
    """Give a command the options that select tasks, and call it with a `_Job` in their place."""
    queue_flags = ["-Q", "--queues", *(["--from"] if shelf == "dead" else [])]

    def decorate(command: Command) -> Command:
        @click.option("--task", "patterns", multiple=True, help="A name, or a pattern with * or ?.")
        @click.option("--id", "ids", multiple=True, help="A task's ID. More may follow it.")
        @click.argument("more_ids", nargs=-1, metavar="[ID]...")
        @click.option(*queue_flags, "names", help="Queues, separated by commas. By default, all.")
        @click.option(
            "--limit",
            type=click.IntRange(min=0),
            default=limit,
            show_default=True,
            help="0 for all.",
        )
        @json_option
        @functools.wraps(command)
        def run(
            patterns: Sequence[str],
            ids: Sequence[str],
            more_ids: Sequence[str],
            names: str | None,
            limit: int,
            as_json: bool,
            **others: Any,
        ) -> None:
            from .actions import Actions
            from .selection import Selection, Selector

            if names is not None and not split(names):
                raise click.UsageError("-Q needs the name of a queue.")
            stripped = [{each.strip() for each in texts} for texts in (patterns, [*ids, *more_ids])]
            selector = Selector(stripped[0], stripped[1], split(names), limit or math.inf)
            with (
                visiting() as visitor,
                contextlib.closing(Selection(current_app(), visitor, shelf, selector)) as selection,
            ):
                actions = Actions(current_app(), visitor.server)
                command(_Job(shelf, selector, selection, actions, as_json), **others)
            for each in sorted(selection.not_found):
                warn(_NOT_FOUND[shelf].format(each))
            click.get_current_context().exit(bool(selection.not_found or actions.fell_short))

        return run

    return decorate


def _add_list(group: click.Group, shelf: "Shelf", summary: str, empty: str) -> None:
    @group.command("list", help=summary)
    @_selecting(shelf, limit=100)
    @click.option("--by-task", is_flag=True, help="Count them all by name instead.")
    def list_tasks(job: _Job, by_task: bool) -> None:
        from .summary import with_errors

        tasks = job.selection.read()
        if by_task:
            show(_by_task(tasks), job.as_json, empty)
            return
        rows = (each.row(shelf) for each in _limited(job, tasks))
        if show(with_errors(current_app(), rows), job.as_json, empty) == job.selector.limit:
            _say_how_many_more(job)


def _limited(job: _Job, tasks: Iterable["Task"]) -> Iterator["Task"]:
    """Stop at the limit, or once each ID is found, as to look further could rewrite a queue."""
    missing = set(job.selector.ids)
    for count, task in enumerate(tasks, 1):
        yield task
        missing.discard(task.id or "")
        if count == job.selector.limit or (job.selector.ids and not missing):
            job.selection.not_found.clear()
            return


def _say_how_many_more(job: _Job) -> None:
    selector, total = job.selector, job.selection.total()
    is_narrowed = selector.patterns or selector.ids or (selector.queues and job.shelf == "dead")
    if total is None:
        warn("There may be more. To list all, give --limit 0.")
    elif (more := total - int(selector.limit)) > 0:
        warn(
            f"There are {'up to ' if is_narrowed else ''}{more} more. To list all, give --limit 0."
        )


def _by_task(tasks: Iterable["Task"]) -> list[dict[str, Any]]:
    counts = Counter((each.name, each.queue) for each in tasks).most_common()
    return [{"task": name, "queue": queue, "count": count} for (name, queue), count in counts]


def _confirm(job: _Job, question: str) -> None:
    if rows := _by_task(_limited(job, job.selection.read())):
        show(rows, False, "", err=True)
        click.confirm(question.format(sum(each["count"] for each in rows)), abort=True, err=True)


def _report(job: _Job, counts: dict[str, int | None]) -> None:
    missing = {"not_found": sorted(job.selection.not_found)} if job.selector.ids else {}
    text = ", ".join(f"{count} {what}" for what, count in counts.items() if count is not None)
    click.echo(json.dumps(counts | missing) if job.as_json else f"{text}.")


@click.group()
def waiting() -> None:
    """List, delete or move the tasks that wait for a worker."""


_add_list(waiting, "waiting", "Show waiting tasks, the next to run first.", "No waiting tasks.")


@waiting.command()
@_selecting("waiting")
@_force_option
def delete(job: _Job, force: bool) -> None:
    """Delete waiting tasks, and mark them REVOKED."""
    if not force:
        _confirm(job, "Delete these {} task(s) for good?")
    _report(job, {"deleted": job.selection.change(list, job.actions.mark_revoked)})


@waiting.command()
@_selecting("waiting")
@click.option("--to-queue", required=True, metavar="NAME", help="The queue to put them on.")
def move(job: _Job, to_queue: str) -> None:
    """Move waiting tasks to the tail of another queue."""
    if not to_queue.strip():
        raise click.UsageError("--to-queue needs the name of a queue.")
    action = functools.partial(job.actions.move_to, to_queue.strip())
    _report(job, {"moved": job.selection.change(action)})


@click.group()
def scheduled() -> None:
    """List, run or cancel the tasks that wait in the broker for their ETA."""


_add_list(
    scheduled,
    "scheduled",
    "Show scheduled tasks and retries, some of the soonest first.",
    "No scheduled tasks.",
)


@scheduled.command()
@_selecting("scheduled")
def run(job: _Job) -> None:
    """Send scheduled tasks and retries to their queues now."""
    if not (job.selector.ids or job.selector.patterns or job.selector.queues):
        raise click.UsageError("Say which tasks, with --id, --task or -Q. For all, --task '*'.")
    _report(job, {"sent": job.selection.change(job.actions.run_now)})


@scheduled.command()
@_selecting("scheduled")
@_force_option
def cancel(job: _Job, force: bool) -> None:
    """Remove scheduled tasks, and mark them REVOKED."""
    # A script that names each task knows what it touches.
    if not (force or (job.selector.ids and not sys.stdin.isatty())):
        _confirm(job, "Cancel these {} task(s)?")
    cancelled: list[str] = []

    def revoke(tasks: list["Task"]) -> None:
        job.actions.mark_revoked(tasks)
        cancelled.extend(each.id for each in tasks if each.id and job.as_json)

    count = job.selection.change(list, revoke)
    result = {"cancelled": sorted(cancelled), "not_found": sorted(job.selection.not_found)}
    click.echo(json.dumps(result) if job.as_json else f"{count} cancelled.")


@click.group("dead-letters")
def dead_letters() -> None:
    """List, requeue or purge the dead-letter queue."""


_add_list(dead_letters, "dead", "Show dead letters, oldest first.", "No dead letters.")


@dead_letters.command()
@_selecting("dead")
def requeue(job: _Job) -> None:
    """Send dead letters back where they came from, with fresh retries."""
    count = job.selection.change(job.actions.requeue)
    _report(job, {"requeued": count, "left": job.selection.total()})


@dead_letters.command()
@_selecting("dead")
@_force_option
def purge(job: _Job, force: bool) -> None:
    """Delete dead letters for good."""
    if not force:
        _confirm(job, "Delete these {} dead letter(s) for good?")
    _report(job, {"purged": job.selection.change(list), "left": job.selection.total()})
