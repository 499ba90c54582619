"""Locks that survive a fork, as for a DataLoader's workers."""

import os
import threading


def fork_safe_lock() -> threading.RLock:
    """A lock that a fork waits for, so that the child never inherits it from another thread.

    It is reentrant, since a finalizer or a signal handler may run in the thread that holds it.
    """
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock
