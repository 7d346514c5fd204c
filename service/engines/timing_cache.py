"""Keeps the builder's kernel timings between builds, which makes later ones much quicker."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from service.engines.targets import Machine
from service.settings import read_settings

log = logging.getLogger(__name__)


def timing_cache_path(target: str, machine: Machine) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path(os.environ.get("HOME", "."), ".cache"), "octavo")
    name = re.sub(r"[^A-Za-z0-9.]+", "-", f"{target} {machine.gpu} {machine.runtime_version}")
    return Path(read_settings().cache or usual, f"{name}.timings")


@contextmanager
def timing_cache(config: Any, path: Path) -> Iterator[None]:
    """A cache that cannot be read or written only costs time."""
    try:
        timings = config.create_timing_cache(path.read_bytes())
    except OSError:
        timings = None
    if timings is None or not config.set_timing_cache(timings, False):
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
    yield
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(bytes(timings.serialize()))
        partial.replace(path)
    except OSError as error:
        log.info("The timing cache was not kept: %s", error)
