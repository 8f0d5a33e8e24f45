"""`duly key`: makes an encryption key, and moves a store's data to it."""

import time

import typer

from duly.cli.core.command import Commands, complete
from duly.cli.core.loading import load_app
from duly.cli.core.options import CallerOption
from duly.cli.core.terminal import json_wanted, report, say, show_json
from duly.engine.commands.rotate import Rotation
from duly.model.errors import StoreError
from duly.model.keyring import Keyring, new_key
from duly.process.exit_codes import REFUSED
from duly.store.resealing import CLEAR

commands = Commands(name="key", help="Make and rotate encryption keys.", no_args_is_help=True)
_TELL_SECONDS = 1


@commands.command()
def new() -> None:
    """Print a new key. It is stored nowhere."""
    key = new_key()
    [key_id] = Keyring([key]).ids
    if json_wanted.get():
        show_json({"id": key_id, "key": key})
    else:
        say(f"the ID of this key is {key_id}; keep it safe, as what it encrypts is lost without it")
        print(key)


@commands.command()
def rotate(caller: CallerOption = None) -> None:
    """Encrypt all data with the first key. Exits with 1 while another key is still needed."""
    app, told_at = load_app(), time.monotonic()

    def tell(checked: int, rewritten: int) -> None:
        nonlocal told_at
        if time.monotonic() - told_at >= _TELL_SECONDS:
            told_at = time.monotonic()
            say(f"rows so far: {checked:,} checked, {rewritten:,} encrypted")

    try:
        rotation = complete(app, app.rotate_keys(caller=caller, progress=tell))
    except KeyboardInterrupt:
        say("stopped; keep every key, and run the same command again for the rest")
        raise
    except StoreError as error:
        error.add_note("keep every key, and run the same command again for the rest")
        raise
    report(rotation.to_dict(), "\n".join(_lines(rotation)))
    if not rotation.done:
        raise typer.Exit(REFUSED)


@commands.command()
def undo(caller: CallerOption = None) -> None:
    """Allow clear text again, after a key was given by mistake. Refused if any data is encrypted."""
    app = load_app()
    complete(app, app.undo_encryption(caller=caller))
    report({"encrypted": False}, "the store takes clear text again, and needs no key")


def _lines(it: Rotation) -> list[str]:
    lines = [f"{it.rewritten:,} row{'s' * (it.rewritten != 1)} encrypted with the key {it.key}"]
    lines += (f"the key {key} is no longer needed, except by older backups" for key in it.retired)
    for key, why in it.needed.items():
        what = "some text may be clear" if key == CLEAR else f"the key {key} is still needed"
        lines.append(f"{what}: {why}")
    return [*lines, f"warning: {it.warning}"] if it.warning else lines
