"""Marks a thread that does the store's work itself, and so cannot also wait for the store."""

import threading

from duly.model.errors import Misuse


class OwnWrite(threading.local):
    """Whether other calls to the store may be waiting for this thread. Python may run a `__del__` there.

    It is no context manager, since Ctrl-C can strike before the first line of an `__exit__`.
    """

    under_way = False

    def refuse_amid(self) -> None:
        """Raise if this thread is marked, since a call that waited would wait for good."""
        if self.under_way:
            raise Misuse(
                "a _sync method was called amid this thread's own work on the store, as from "
                "__del__; note the work there, and do it afterwards"
            )


own_write = OwnWrite()
