"""What a test needs from a store beyond the port: a fresh one, and control of its clock."""

from duly.store import open_store


class SqliteBackend:
    def __init__(self, folder):
        self.path = folder / "duly.db"
        self.url = f"sqlite:///{self.path}"

    async def advance(self, seconds):
        """Move the store's clock, for every process that uses it."""
        store = await open_store(self.url)
        await store.advance_clock(round(seconds * 1e6))
        await store.close()


BACKENDS = {"sqlite": SqliteBackend}
