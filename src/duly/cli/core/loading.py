"""Finds and imports the app that a command works on."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from duly.cli.core.command import named_app, store_option
from duly.cli.core.logs import hold_format
from duly.engine.app import App, runtime_of
from duly.engine.declare import discovery
from duly.model.errors import DulyError, Misuse

_FORMS = "module:attribute or file.py:attribute, such as shop:app"
_OWN_FOLDER = Path(__file__).parents[2]


def load_app(
    argument: str | None = None,
    *,
    required: bool = False,
    create_store: bool = False,
    manifest_file: Path | None = None,
) -> App:
    """Return the named app, or else an empty one, set to use the command's `--store`.

    With a manifest, its modules take the place of discovery, and the app must match it.
    """
    spec, store = named_app(argument), store_option()
    if (required or manifest_file) and not spec:
        raise Misuse(f"this command needs an app; set --app or DULY_APP to {_FORMS}")
    if not spec:
        app = App()
    elif manifest_file:
        app = _find_by_manifest(spec, manifest_file)
    else:
        app = _find(spec)
    hold_format()
    app.store = store or app.store
    runtime_of(app).create_store = create_store
    return app


def source_folders(spec: str) -> list[Path]:
    """Return the working directory, and the app's folder if it is elsewhere. Imports nothing."""
    source, here = _split(spec)[0], Path.cwd()
    if source.endswith(".py"):
        folders = [_package_root(Path(source))[0]]
    else:
        sys.path.insert(0, str(here))
        found = importlib.util.find_spec(source.partition(".")[0])
        sys.path.pop(0)
        folders = [Path(it) for it in (found and found.submodule_search_locations) or ()]
        if found and found.origin and not folders:
            folders = [Path(found.origin).parent]
    return [here, *(it for it in folders if it.is_dir() and not it.is_relative_to(here))]


def _split(spec: str) -> tuple[str, str]:
    source, _, attribute = spec.rpartition(":")
    is_module = all(part.isidentifier() for part in source.split("."))
    if not attribute.isidentifier() or not (is_module or source.endswith(".py")):
        raise Misuse(f"APP must be {_FORMS}, not {spec!r}")
    return source, attribute


def _find_by_manifest(spec: str, file: Path) -> App:
    from duly.manifest import changes, manifest  # slow to import, and most commands have none

    built = manifest.read(file)
    with discovery.only(built.modules):
        app = _find(spec, built.modules)
    changes.refuse_mismatch(built, manifest.describe(app), file)
    return app


def _find(spec: str, listed: Sequence[str] = ()) -> App:
    source, attribute = _split(spec)
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else _import_named(source)
        app = getattr(module, attribute, None)
        if isinstance(app, App):
            for name in listed:
                _import_listed(name)
            _ = app.operations  # imports what it includes
            return app
    except DulyError as error:
        _locate(error)
        raise
    except Exception as error:
        failure = Misuse(f"{source} cannot be imported: {type(error).__name__}: {error}")
        _locate(failure, error)
        raise failure from None
    apps = [f"{source}:{name}" for name, item in vars(module).items() if isinstance(item, App)]
    problem = "does not exist" if app is None else f"is a {type(app).__name__}, not a duly.App"
    remedy = f"did you mean {' or '.join(apps)}?" if apps else "add app = duly.App() to the module"
    raise Misuse(f"{spec} {problem}; {remedy}")


def _import(name: str, missing: DulyError) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        raise


def _import_named(name: str) -> ModuleType:
    remedy = "run duly where it can be imported, or give its path as file.py:attribute"
    return _import(name, Misuse(f"there is no module {name}; {remedy}"))


def _import_listed(name: str) -> ModuleType:
    from duly.manifest.manifest import ManifestError

    problem = f"the manifest lists the module {name}, which cannot be found; run duly build"
    return _import(name, ManifestError(problem))


def _import_file(given: Path) -> ModuleType:
    """Import it under the name that its neighbours use, so that they all get the same app."""
    if not given.is_file():
        raise Misuse(f"there is no file {given.absolute()}; check the path in APP")
    root, parts = _package_root(given)
    if any("." in part for part in parts):
        raise Misuse(f"Python cannot import {given}, as a name has a dot in it; rename it")
    sys.path.insert(0, str(root))
    module = importlib.import_module(".".join(parts))
    if not module.__file__ or not given.samefile(module.__file__):
        raise Misuse(f"{given} has the name of another module, {module.__name__}; rename it")
    return module


def _package_root(file: Path) -> tuple[Path, list[str]]:
    """Return the folder that a file is imported from, and the parts of its module's name."""
    root, parts = file.parent.resolve(), [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    return root, parts


def _locate(error: Exception, cause: Exception | None = None) -> None:
    """Note the imports that were under way and the line that raised, in place of a traceback."""
    frames = traceback.extract_tb((cause or error).__traceback__)
    for frame in frames:
        telling = frame.line and (frame.name == "<module>" or frame is frames[-1])
        if telling and not Path(frame.filename).is_relative_to(_OWN_FOLDER):
            error.add_note(f"  at {frame.filename}:{frame.lineno}: {frame.line}")
