"""Keeping gRPC from aborting a child that was forked while another thread was waiting in a call.

gRPC's epoll engine remembers the waiting thread by an address on its stack, and the child inherits
that. glibc gives the same stack to one of the child's new threads, and gRPC aborts when that thread
waits at the same address. glibc does not reuse a stack that is too small, so the child asks for a
little more.
"""

import functools
import os
import sys
import threading

_USUAL_STACK = 8 * 2**20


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
