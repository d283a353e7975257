"""Keeping gRPC from aborting or hanging a child that was forked during another thread's call.

By default, threads that wait in calls share one epoll engine, whose locks and waiters a child
inherits as they are. gRPC has a newer way to wait, which shares nothing, and we turn that on.

That comes too late if the program has used gRPC before it imports us. Then the most common fault is
still avoided. The engine remembers a waiting thread by an address on its stack, glibc gives the
same stack to one of the child's threads, and gRPC aborts when that one waits at the same address.
glibc does not reuse a stack that is too small, so the child asks for a little more.
"""

import functools
import os
import sys
import threading

_USUAL_STACK = 8 * 2**20


def configure_grpc() -> None:
    """gRPC reads these when it is imported, or in newer releases when its first channel is made."""
    os.environ.setdefault("GRPC_EXPERIMENTS", "pollset_alternative")
    # At its default level, it writes a harmless line for each fork made while a stream is open.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")


@functools.cache
def protect_children() -> None:
    if sys.platform == "linux":
        import resource

        def outgrow_inherited_stacks() -> None:
            # A size that the program chose is kept, to within a page. Without one, this returns 0.
            default, _ = resource.getrlimit(resource.RLIMIT_STACK)
            inherited = threading.stack_size() or max(default, _USUAL_STACK)
            threading.stack_size(inherited + resource.getpagesize())

        os.register_at_fork(after_in_child=outgrow_inherited_stacks)
