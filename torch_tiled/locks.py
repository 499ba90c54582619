"""Locks that survive a fork, as for a DataLoader's workers."""

import os
import threading


def fork_safe_lock() -> threading.Lock:
    """A fork waits for it, or the child could inherit it held by a thread that it lacks."""
    lock = threading.Lock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock
