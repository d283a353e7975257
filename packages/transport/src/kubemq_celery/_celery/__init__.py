"""What Celery needs in a process that uses KubeMQ. A worker's own modules load when it starts."""

from _kubemq_celery_hook import when_imported

from . import patches


def register() -> None:
    """The start-up hook calls this once, when both Celery and our client have been imported."""
    patches.keep_grpc_files_in_children()
    patches.describe_tasks_in_headers()
    when_imported(["flower.utils.broker"], patches.show_queues_in_flower)
    when_imported(["celery.bin.migrate"], patches.migrate_into_the_namespace)
