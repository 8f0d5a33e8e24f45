"""An operation's HTTP route, as it is declared."""

import re
from dataclasses import dataclass

from duly.model.errors import DeclarationError

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
# Duly serves these paths, and what lies below them, itself.
RESERVED = ("/operations", "/api/v1", "/console", "/openapi.json", "/health", "/ready", "/metrics")
_PARAMETER = re.compile(r"\{([A-Za-z_]\w*)\}")
_PATH = re.compile(rf"/|(/([\w.~:@-]|{_PARAMETER.pattern})+)+/?", re.ASCII)


@dataclass(frozen=True, slots=True)
class Route:
    """A method and a path, in which `{field}` binds a field of the value."""

    method: str
    path: str

    @classmethod
    def parse(cls, text: str) -> "Route":
        """Read a route such as `POST /customers/{customer}/invoices`."""
        words = text.split() if isinstance(text, str) else []
        if len(words) != 2 or words[0].upper() not in METHODS or not _PATH.fullmatch(words[1]):
            raise DeclarationError(
                f"route {text!r} must be a method ({', '.join(METHODS)}) and a path, "
                'such as "POST /customers/{customer}/invoices"'
            )
        route = cls(words[0].upper(), words[1])
        for prefix in RESERVED:
            if f"{route.path}/".startswith(f"{prefix}/"):
                raise DeclarationError(f"route {text!r}: Duly serves {prefix}; choose another path")
        if len(set(route.parameters)) < len(route.parameters):
            raise DeclarationError(f"route {text!r} names a field twice; name each once")
        return route

    @property
    def parameters(self) -> list[str]:
        """The fields that the path binds."""
        return _PARAMETER.findall(self.path)

    @property
    def pattern(self) -> str:
        """Equal for two routes that match the same requests."""
        return f"{self.method} {_PARAMETER.sub('{}', self.path)}"

    def __str__(self) -> str:
        return f"{self.method} {self.path}"
