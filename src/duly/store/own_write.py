"""Marks a thread that writes to the store by itself, and so cannot also wait for the store."""

import threading

from duly.model.errors import Misuse


class OwnWrite(threading.local):
    """A block in which this thread holds the store's write lock. Python may run a `__del__` there."""

    under_way = False

    def __enter__(self) -> None:
        self.refuse_amid()
        self.under_way = True

    def __exit__(self, *_: object) -> None:
        self.under_way = False

    def refuse_amid(self) -> None:
        """Raise if this thread is in the block, since a call that waited would wait for good."""
        if self.under_way:
            raise Misuse(
                "a _sync method was called amid this thread's own write, as from __del__; "
                "note the work there, and do it afterwards"
            )


own_write = OwnWrite()
