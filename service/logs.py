"""The log of a server or a worker: one event to a line."""

import logging
import sys

from pythonjsonlogger.json import JsonFormatter

from service.settings import Settings


def start_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    if settings.log_format == "json" or (settings.log_format == "auto" and not sys.stderr.isatty()):
        names = {"levelname": "level", "name": "logger"}
        handler.setFormatter(JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time"))
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("service").setLevel(logging.INFO)
    logging.getLogger("dbos").addHandler(handler)  # else it adds one of its own
    logging.getLogger("dbos").propagate = False
