"""Locks that survive a fork, as for a DataLoader's workers."""

import os
import threading


def fork_safe_lock() -> threading.RLock:
    """A fork waits for it, or the child could inherit it held by a thread that it lacks.

    It is reentrant, since a finalizer or a signal handler may run in the thread that holds it.
    """
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock
