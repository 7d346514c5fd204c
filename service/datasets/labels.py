"""Finds the labels of files, in a table beside them or in the names of their folders."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_LABEL_HEADING = re.compile(r"label|class|category|target|^y$")
_LARGEST_TABLE = 1 << 28


def find_labels(samples: Sequence[str], files: Mapping[str, Path], warn: Callable[[str], None]) -> dict[str, int]:
    """`samples` and `files` are paths within the dataset. Either every sample gets a label, or none does."""
    tables = {name: path for name, path in files.items() if name.lower().endswith(TABLE_SUFFIXES)}
    listed: dict[str, str] = {}
    for path in tables.values():
        if path.stat().st_size <= _LARGEST_TABLE:
            listed = _from_table(_rows(path), samples) | listed
    if listed and (missing := [name for name in samples if name not in listed]):
        warn(f"{len(missing)} files, such as {missing[0]}, are not in the table of labels, so no label is used.")
        return {}
    words = [name for name, label in listed.items() if _number(label) is None]
    if 0 < 2 * len(words) < len(listed):
        warn(f"Most labels are numbers, and that of {words[0]} is {listed[words[0]]!r}, so no label is used.")
        return {}
    if not listed and (unused := [name for name in tables if "label" in name.lower() and name.lower().endswith("sv")]):
        warn(f"{unused[0]} has no column of file names beside a column of labels, so it is not used.")
    return _numbered(listed or _from_folders(samples))


def _numbered(labels: Mapping[str, str]) -> dict[str, int]:
    """Numbers stand for themselves. Names are counted in sorted order, as torchvision and Keras do."""
    numbers = {label: number for label in set(labels.values()) if (number := _number(label)) is not None}
    if len(numbers) < len(set(labels.values())):
        numbers = {label: index for index, label in enumerate(sorted(set(labels.values())))}
    return {name: numbers[label] for name, label in labels.items()}


def _number(label: str) -> int | None:
    try:
        value = float(label.replace(",", ".").replace("_", " "))
    except ValueError:
        return None
    return int(value) if value.is_integer() and abs(value) < 2**31 else None


def _from_folders(samples: Sequence[str]) -> dict[str, str]:
    folders = {name: PurePosixPath(name).parent for name in samples}
    distinct = set(folders.values())
    are_siblings = len({folder.parent for folder in distinct}) == 1 and all(folder.name for folder in distinct)
    are_splits = all(re.match(r"train|val|test|calib", folder.name.lower()) for folder in distinct)
    return {n: f.name for n, f in folders.items()} if len(distinct) > 1 and are_siblings and not are_splits else {}


def _rows(path: Path) -> list[list[str]]:
    content = path.read_bytes()
    try:
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        text = content.decode("cp1252", errors="replace")
    lines = [line.strip() for line in text.replace("\0", "").splitlines()]
    delimiter = max(",;\t|", key=lambda mark: sum(mark in line for line in lines))
    if 2 * sum(delimiter in line for line in lines) < sum(map(bool, lines)):
        return [line.rsplit(maxsplit=1) for line in lines if line]
    try:
        return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    except csv.Error:
        return []


def _from_table(rows: Sequence[Sequence[str]], samples: Sequence[str]) -> dict[str, str]:
    find = _finder(samples)
    hits = Counter(column for row in rows for column, cell in enumerate(row) if find(cell))
    if not hits:
        return {}

    def likelihood(column: int) -> tuple[int, bool, bool, int]:
        """Labels may look like file names without their suffix."""
        cells = [row[column] for row in rows if column < len(row)]
        is_titled_label = any(_LABEL_HEADING.search(cell.lower()) for cell in cells[:3] if not find(cell))
        return (
            len(set(map(find, cells)) - {None}),
            any("." in c for c in cells if find(c)),
            not is_titled_label,
            -column,
        )

    file_column = max(hits, key=likelihood)
    named = {
        index: name for index, row in enumerate(rows) if file_column < len(row) and (name := find(row[file_column]))
    }
    columns = [
        c for c in range(min(len(rows[i]) for i in named)) if c != file_column and all(rows[i][c] for i in named)
    ]
    headings = [row for row in rows[: min(named)] if len(row) > file_column]
    titled = [c for c in columns if any(c < len(row) and _LABEL_HEADING.search(row[c].lower()) for row in headings)]
    numeric = [c for c in titled or columns if all(_number(rows[i][c]) is not None for i in named)]
    candidates = numeric or titled or columns
    if not candidates:
        return {}
    return {name: rows[index][candidates[0 if titled else -1]] for index, name in named.items()}


def _finder(samples: Sequence[str]) -> Callable[[str], str | None]:
    """Tables name a file by its path, by the end of that, or without its suffix, and in any letter case."""

    def endings(path: str) -> list[str]:
        parts = PurePosixPath(unicodedata.normalize("NFC", path).casefold().replace("\\", "/")).parts
        return ["/".join(parts[start:]) for start in range(len(parts))]

    known: dict[str, str | None] = {}
    for name in samples:
        for ending in {*endings(name), *endings(name.removesuffix(PurePosixPath(name).suffix))}:
            known[ending] = None if ending in known else name
    return lambda cell: next((known[ending] for ending in endings(cell) if ending in known), None)
