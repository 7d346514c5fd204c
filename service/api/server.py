"""Runs the API, and unless told otherwise a worker beside it."""

import gc
import ipaddress
import logging
import os
import signal
import socket
import time
from types import FrameType
from typing import NoReturn

import uvicorn

from service.api.app import create_app
from service.api.context import Context
from service.api.reader import Reader
from service.errors import OctavoError
from service.jobs.queue import JobQueue
from service.jobs.worker import Worker
from service.registry import tokens
from service.registry.storage import Storage, open_storage
from service.settings import Settings

log = logging.getLogger(__name__)


def serve(listener: socket.socket, settings: Settings, with_worker: bool) -> NoReturn:
    host, port = listener.getsockname()[:2]
    is_loopback = ipaddress.ip_address(host).is_loopback
    storage = open_storage(settings, "server" if with_worker else "api")
    _require_sign_in(storage, settings, None if is_loopback else host)
    queue = JobQueue(storage.database, settings.max_queue)
    worker = Worker(storage, queue, settings) if with_worker else None
    deadline = 0.0

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            nonlocal deadline
            deadline = (
                0 if self.should_exit and sig == signal.SIGINT else deadline or time.monotonic() + settings.stop_seconds
            )
            if worker is not None:
                worker.stop_taking_tasks()
            super().handle_exit(sig, frame)

    app = create_app(
        Context(settings, storage, queue, Reader(storage.database), lambda: server.should_exit), is_loopback
    )
    config = uvicorn.Config(
        app, log_config=None, access_log=False, timeout_graceful_shutdown=int(settings.stop_seconds)
    )
    server: Server = Server(config)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)
    log.info(
        "Octavo is at http://%s:%d, with its data in %s", f"[{host}]" if ":" in host else host, port, settings.data
    )
    gc.freeze()  # a full collection of all that was imported would stall every request
    server.run([listener])
    if worker is not None:
        worker.leave(lambda: time.monotonic() > deadline)
    logging.shutdown()
    os._exit(0)  # a stage that is still running dies with this process


def _require_sign_in(storage: Storage, settings: Settings, open_host: str | None) -> None:
    with storage.database.begin() as connection:
        if settings.admin_token is not None:
            tokens.adopt_admin(connection, settings.admin_token.get_secret_value())
        if open_host and not tokens.were_ever_made(connection):
            message = f"There are no tokens, so anyone who can reach {open_host} could use Octavo."
            hint = "Make one first with `octavo token create NAME --scope admin`, or set OCTAVO_ADMIN_TOKEN."
            raise OctavoError("invalid_settings", message, hint)
