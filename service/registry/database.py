"""Opens the database and brings its tables up to date."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from service.errors import OctavoError, brief


def open_database(path: Path) -> sa.Engine:
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)), connect_args={"timeout": 30})

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _record: Any) -> None:
        connection.execute("PRAGMA journal_mode=WAL")  # polling never waits for a writer
        connection.execute("PRAGMA foreign_keys=ON")

    try:
        _migrate(engine)
    except CommandError as error:
        message = f"The database was written by a newer Octavo: {brief(error)}."
        raise OctavoError("invalid_settings", message, "Upgrade Octavo, or choose another --data.") from error
    except sa.exc.DatabaseError as error:
        message = f"The database {path} cannot be opened: {error.orig}."
        raise OctavoError("storage_error", message, "Check the file, or choose another --data.") from error
    return engine


def _migrate(engine: sa.Engine) -> None:
    config = Config()
    config.set_main_option("script_location", "service.registry:migrations")
    with engine.begin() as connection:
        # Python's sqlite3 starts no transaction for DDL, and half a migration could not be resumed.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
