"""Keeping gRPC sound in a child that is forked while other threads use it, and in its parent.

A child inherits any lock that a thread holds inside gRPC, and finishes gRPC's work in progress,
even if that is a write to its parent's socket. So a fork lets calls end first, and new ones wait.

By default, threads that wait in long calls share one epoll engine, whose locks and waiters a child
inherits as they are. gRPC has a newer way to wait, which shares nothing, and we turn that on.

That comes too late if the program has used gRPC before it imports us. Then the most common fault is
still avoided. The engine remembers a waiting thread by an address on its stack, glibc gives the
same stack to one of the child's threads, and gRPC aborts when that one waits at the same address.
glibc does not reuse a stack that is too small, so the child asks for a little more.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator

_USUAL_STACK = 8 * 2**20
#: Seconds that a fork waits for calls. One that lasts longer is at rest, waiting for the server.
_PATIENCE = 0.02

# These have no lock, which a child could inherit, and which gevent might not have patched.
_calling: set[int] = set()
#: For each thread that is about to fork, until when new calls wait for it at most.
_forking: dict[int, float] = {}


def configure_grpc() -> None:
    """gRPC reads these when it is imported, or in newer releases when its first channel is made."""
    os.environ.setdefault("GRPC_EXPERIMENTS", "pollset_alternative")
    # At its default level, it writes a harmless line for each fork made while a stream is open.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")


@contextlib.contextmanager
def between_forks() -> Iterator[None]:
    """Keep a call and another thread's fork apart, for as long as either can be asked to wait."""
    if (me := threading.get_ident()) in _calling:
        yield
        return
    try:
        _calling.add(me)
        while _forking and time.monotonic() < max(_forking.copy().values(), default=0):
            _calling.discard(me)
            time.sleep(0.001)
            _calling.add(me)
        yield
    finally:
        _calling.discard(me)


def _let_calls_end() -> None:
    me, began = threading.get_ident(), time.monotonic()
    # A caller may hold a lock that another of the fork's hooks needs, so its wait has an end too.
    _forking[me] = began + 5 * _PATIENCE
    while _calling - {me} and time.monotonic() < began + _PATIENCE:
        time.sleep(0.0002)


def _let_calls_begin() -> None:
    _forking.pop(threading.get_ident(), None)


def _forget_other_threads() -> None:
    _calling.clear()
    _forking.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_let_calls_end,
        after_in_parent=_let_calls_begin,
        after_in_child=_forget_other_threads,
    )


@functools.cache
def protect_children() -> None:
    def replace_plugin_lock() -> None:
        # grpcio takes this whenever a call ends, which may be on a thread of its own.
        vars(sys.modules["grpc._observability"])["_plugin_lock"] = threading.RLock()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=replace_plugin_lock)
    if sys.platform == "linux":
        import resource

        def outgrow_inherited_stacks() -> None:
            # A size that the program chose is kept, to within a page. Without one, this returns 0.
            default, _ = resource.getrlimit(resource.RLIMIT_STACK)
            inherited = threading.stack_size() or max(default, _USUAL_STACK)
            threading.stack_size(inherited + resource.getpagesize())

        os.register_at_fork(after_in_child=outgrow_inherited_stacks)
