"""Makes a fork wait while other threads are compiling.

A child has only the thread that forked. What the others held stays locked in it for good, and much of that is not ours
to renew: NVRTC's locks, a module that is half imported, and in Python 3.11 each `cached_property`.
"""

# Handlers run before a fork in the reverse order of their registration. Those of these two take locks that a compiling
# thread needs, so they must be registered before the one that waits for that thread.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

# Seconds for which new work gives way to a fork. Not for ever: the work that the fork waits for may depend on it.
_PATIENCE = 10.0


class _Gate:
    """A readers-writer lock: any number of threads may work, or one may fork."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._depths = Counter[int]()  # of the threads that are working, by their identities
        self._waiting_forks = 0

    def enter(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            if thread not in self._depths:
                self._changed.wait_for(lambda: not self._waiting_forks, _PATIENCE)
            self._depths[thread] += 1

    def leave(self) -> None:
        with self._changed:
            self._depths -= Counter([threading.get_ident()])
            self._changed.notify_all()

    def give_way(self) -> None:
        if self._waiting_forks and self._depths[threading.get_ident()] == 1:
            self.leave()
            self.enter()

    def before_fork(self) -> None:
        self._changed.acquire()
        self._waiting_forks += 1
        # A thread that forks from inside its work is at a point of its own choosing, so no other fork waits for it.
        depth = self._depths.pop(threading.get_ident(), 0)
        try:
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._depths)
        finally:
            self._depths += Counter({threading.get_ident(): depth})
            self._waiting_forks -= 1

    def after_fork_in_parent(self) -> None:
        self._changed.notify_all()
        self._changed.release()

    def after_fork_in_child(self) -> None:
        self._changed, self._waiting_forks = threading.Condition(), 0


_gate = _Gate()
os.register_at_fork(
    before=_gate.before_fork, after_in_parent=_gate.after_fork_in_parent, after_in_child=_gate.after_fork_in_child
)


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Makes a fork by another thread wait until this ends. It may be nested, and it goes outside any lock."""
    _gate.enter()
    try:
        yield
    finally:
        _gate.leave()


def let_forks_pass() -> None:
    """Lets a waiting fork go ahead, at a point of long work that holds no lock. Nested, it does nothing."""
    _gate.give_way()
