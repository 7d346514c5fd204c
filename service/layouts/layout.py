"""A folder, described before any of it is read."""

from collections.abc import Callable
from dataclasses import dataclass, field

# Gives a small file of the version, by its path.
ReadFile = Callable[[str], bytes]


@dataclass
class Layout:
    files: dict[str, bytes | str] = field(default_factory=dict)
    """By path: the content, or the path of the version's file that goes there."""
    warnings: list[str] = field(default_factory=list)
