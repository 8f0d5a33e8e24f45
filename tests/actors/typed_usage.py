"""A user's file for mypy. Strict mode reports an unused `ignore`, so each one is a check too."""

from typing import assert_type

from duly.actors import Actor, ActorSystem, Ref, Reply


class Length(Actor[str, int]):
    async def receive(self, message: str) -> int:
        assert_type(self.reply_to, Reply[int])
        assert_type(self.ref, Ref[str, int])
        self.reply_to.tell("one")  # type: ignore[arg-type]
        return len(message)


class Wrong(Actor[str, int]):
    async def receive(self, message: str) -> str:  # type: ignore[override]
        return message


async def use(system: ActorSystem) -> None:
    ref = system.spawn(Length)
    assert_type(ref, Ref[str, int])
    assert_type(system.spawn(lambda: Length()), Ref[str, int])
    assert_type(await ref.ask("abc"), int)
    ref.tell(1)  # type: ignore[arg-type]
    await ref.ask(1)  # type: ignore[arg-type]
    await ref.send(1)  # type: ignore[arg-type]
    system.spawn(Length, on_error="retry")  # type: ignore[arg-type]
