"""The console's menu, in order."""

from duly.web.console import operations

SECTIONS = [
    operations.SECTION,
]
