"""Runs the API and the worker in one process."""

import logging
import os
import signal
import socket
from pathlib import Path
from typing import NoReturn

import uvicorn

from service.api.app import create_app
from service.api.context import Context
from service.jobs.queue import JobQueue
from service.jobs.worker import start_worker
from service.registry.storage import open_storage

log = logging.getLogger(__name__)


def serve(listener: socket.socket, data: Path) -> NoReturn:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("service").setLevel(logging.INFO)
    storage = open_storage(data)
    start_worker(storage)
    app = create_app(Context(storage, JobQueue(storage.database), lambda: server.should_exit))
    server: uvicorn.Server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=10))
    for stop in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again once it has stopped
        signal.signal(stop, server.handle_exit)
    host, port = listener.getsockname()[:2]
    log.info("Octavo is at http://%s:%d, with its data in %s", f"[{host}]" if ":" in host else host, port, data)
    server.run([listener])
    # Stopping takes the same path as crashing: the running stage dies with this process, and starts again later.
    logging.shutdown()
    os._exit(0)
