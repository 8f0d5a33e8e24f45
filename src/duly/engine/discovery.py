"""Imports the modules that an app names in `include`."""

import importlib
import pkgutil

from duly.model.errors import DeclarationError


def discover(name: str) -> None:
    """Import a module, or a package and everything in it but its `__main__`."""
    if not isinstance(name, str) or not all(name.split(".")):
        raise DeclarationError(
            f'include takes full module names, such as "shop.jobs", not {name!r}'
        )
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise DeclarationError(
                f"include names {name!r}, which cannot be found; check its spelling, and that "
                "its directory is on the import path"
            ) from None
        raise
    for found in pkgutil.iter_modules(getattr(module, "__path__", ()), f"{name}."):
        if not found.name.endswith(".__main__"):
            discover(found.name)
