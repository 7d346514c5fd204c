"""Starts the processes that use the database and the store."""

import logging
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from service.engines.targets import is_named
from service.errors import OctavoError
from service.logs import start_logging
from service.processes import hide_environment, in_new_process
from service.registry.database import outages_explained
from service.registry.storage import Storage, open_storage, require_matching_store
from service.settings import Settings, read_settings

log = logging.getLogger(__name__)


@contextmanager
def as_a_service(data: Path | None) -> Iterator[Settings]:
    settings = read_settings(data)
    start_logging(settings)
    hide_environment()
    with outages_explained():
        yield settings


@contextmanager
def opened(data: Path | None, *, must_exist: bool = True) -> Iterator[Storage]:
    with outages_explained():
        yield open_storage(read_settings(data), "command", must_exist=must_exist)


def work(settings: Settings, target: str | None) -> NoReturn:
    from service.engines.this_machine import this_machine
    from service.jobs.queue import JobQueue
    from service.jobs.worker import Worker

    if target is not None and not is_named(target):
        hint = "Leave --target out, or give a name of your own, such as orin."
        raise OctavoError("invalid_settings", f"Every worker with no --target builds for {target}.", hint)
    # In a process of its own, since a CUDA context would hold memory for as long as this one lives.
    serves = (target, in_new_process(this_machine)) if target else None
    storage, signals = open_storage(settings, f"worker-{target or ''}"), list[int]()
    require_matching_store(storage)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda number, frame: signals.append(number))
    worker = Worker(storage, JobQueue(storage.database, settings.max_queue), settings, serves)
    what = f"builds for {serves[0]}: {serves[1]}" if serves else "takes all jobs"
    log.info(
        "Worker %s is ready, and %s. Its database is %s", storage.identity, what, storage.database.url.set(query={})
    )
    while not signals:
        time.sleep(0.1)
    deadline = time.monotonic() + settings.stop_seconds
    worker.leave(lambda: signal.SIGINT in signals[1:] or time.monotonic() > deadline)
    logging.shutdown()
    os._exit(0)  # a stage that is still running dies with this process
