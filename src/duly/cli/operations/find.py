"""The commands that only read: `list` and `inspect`."""

from dataclasses import replace
from typing import Annotated

import typer

from duly.cli.core.command import Commands, complete, named_app, store_option
from duly.cli.core.logs import hold_format
from duly.cli.core.options import AfterOption, SinceOption, UntilOption
from duly.cli.core.terminal import json_wanted, say, show_json
from duly.cli.operations.filters import (
    ChainOption,
    QueueOption,
    StateOption,
    TagOption,
    TenantOption,
    TypeOption,
    read_filter,
)
from duly.cli.operations.views import show_inspection, show_list
from duly.engine.commands.search import MAX_PAGE, search
from duly.engine.commands.status import Summary, summarize
from duly.engine.runtime.runtime import Runtime
from duly.engine.runtime.settings import StoreChoice
from duly.engine.support.garbage import lasting
from duly.model.ids import parse_id

commands = Commands()


@commands.command("list")
def list_operations(
    state: StateOption = None,
    name: TypeOption = None,
    tag: TagOption = None,
    queue: QueueOption = None,
    tenant: TenantOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    correlation: ChainOption = None,
    limit: Annotated[
        int, typer.Option(min=1, max=MAX_PAGE, metavar="N", help="The size of a page.")
    ] = 100,
    after: AfterOption = None,
) -> None:
    """List operations, newest first."""
    wanted = read_filter(state, name, tag, queue, tenant, since, until, correlation)
    runtime = _load_runtime()

    async def page_of(after: str | None, limit: int) -> list[Summary]:
        found = await search(runtime, replace(wanted, after=after, limit=limit))
        return list(map(summarize, found))

    async def read_page() -> tuple[list[Summary], bool]:
        page = await page_of(after, limit)
        return page, len(page) == limit and bool(await page_of(page[-1].id, 1))

    page, more = complete(runtime, read_page())
    if json_wanted.get():
        show_json([summary.to_dict() for summary in page])
    elif page:
        show_list(page)
    else:
        say("no operations match")
    if more:
        say(f"there are more; add --after {page[-1].id}")


@commands.command()
def inspect(
    operation_id: Annotated[str, typer.Argument(metavar="ID", help="The operation's ID.")],
) -> None:
    """Show an operation and its timeline, without its sensitive data."""
    from duly.engine.commands import read  # with timelines and limits, which `list` does without

    runtime = _load_runtime()
    inspection = complete(runtime, read.inspect(runtime, parse_id(operation_id)))
    if json_wanted.get():
        show_json(inspection.to_dict())
    else:
        show_inspection(inspection)


def _load_runtime() -> Runtime:
    """Return what is needed to read the store. The whole engine loads only for a named app."""
    if named_app():
        with lasting():
            from duly.cli.core.loading import load_app
            from duly.engine.app import runtime_of

        return runtime_of(load_app())
    hold_format()
    runtime = Runtime(StoreChoice(None, globals()))
    runtime.url, runtime.create_store = store_option(), False
    return runtime
