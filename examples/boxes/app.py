"""Boxes that any node serves from memory, and that an actor changes one message at a time."""

from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, Field

import duly
from duly.actors import Actor, ActorSystem
from duly.replication import EntryExists, Registry

ASK_SECONDS = 1
MAILBOX = 16


class Named(BaseModel, frozen=True):
    name: Annotated[str, Field(pattern=r"^[a-z0-9-]{1,50}$")]


class Box(Named, frozen=True):
    contents: str


@dataclass(frozen=True)
class Change:
    verb: Literal["add", "update", "delete"]
    box: Named


class Keeper(Actor[Change, None]):
    """What it raises reaches the route that asked."""

    async def receive(self, message: Change) -> None:
        name = message.box.name
        try:
            if message.verb != "delete":
                await boxes.put(name, message.box, exists=message.verb == "update")
            elif not await boxes.delete(name):
                raise no_such_box()
        except EntryExists:
            raise duly.Reject("box.exists", "conflict") from None
        except duly.NotFound:
            raise no_such_box() from None


def no_such_box() -> duly.Reject:
    return duly.Reject("box.not_found", "not_found")


@asynccontextmanager
async def lifespan(app: duly.App):
    async with ActorSystem() as system:
        yield system.spawn(Keeper, mailbox=MAILBOX, on_error="resume")


app = duly.App(lifespan=lifespan)
boxes = Registry(app, "boxes", Box)


@app.operation("box.add", route="POST /boxes")
async def add(box: Box, ctx: duly.Context) -> None:
    """Add a box."""
    await ctx.resources.ask(Change("add", box), timeout=ASK_SECONDS)


@app.operation("box.update", route="PUT /boxes/{name}")
async def update(box: Box, ctx: duly.Context) -> None:
    """Replace what a box holds."""
    await ctx.resources.ask(Change("update", box), timeout=ASK_SECONDS)


@app.operation("box.delete", route="DELETE /boxes/{name}")
async def delete(box: Named, ctx: duly.Context) -> None:
    """Delete a box."""
    await ctx.resources.ask(Change("delete", box), timeout=ASK_SECONDS)


@app.operation("box.get", route="GET /boxes/{name}")
async def get(box: Named) -> Box:
    """Show a box, from this node's copy."""
    if found := await boxes.get(box.name):
        return found
    raise no_such_box()
