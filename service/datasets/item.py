"""One sample that is stored as a file, or as a record in one."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Item:
    name: str
    """How errors refer to it."""
    content: Callable[[], bytes]
    label: int | None = None
