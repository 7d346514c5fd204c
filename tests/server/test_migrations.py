import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from service.registry.database import open_database
from service.registry.tables import metadata
from tests.support.jobs import refusal
from tests.support.server import Server


def test_the_migrations_make_the_tables_that_the_code_uses(tmp_path, settings):
    database = open_database(settings.get("OCTAVO_DATABASE_URL", tmp_path / "db"))
    with database.begin() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    database.dispose()
    assert "newer Octavo" in refusal(open_database, settings.get("OCTAVO_DATABASE_URL", tmp_path / "db")).message


def test_a_database_of_the_first_revision_keeps_its_jobs_and_versions(tmp_path, embedded_server, classifier_files):
    job = embedded_server.published(classifier_files)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/blobs").symlink_to(embedded_server.data / "blobs")
    config, old = Config(), sa.MetaData()
    config.set_main_option("script_location", "service.registry:migrations")
    current = sa.create_engine(f"sqlite:///{embedded_server.data}/octavo.sqlite")
    with (
        sa.create_engine(f"sqlite:///{tmp_path}/data/octavo.sqlite").begin() as connection,
        current.connect() as source,
    ):
        config.attributes["connection"] = connection
        command.upgrade(config, "0001")
        old.reflect(connection, only=["jobs", "job_stages", "models", "versions"])
        for table in old.sorted_tables:
            connection.execute(table.insert(), [dict(row) for row in source.execute(table.select()).mappings()])
    with Server(tmp_path, {}, "--no-worker") as server:
        assert server.job(job["id"]) == job
        route = "/v1/models/shared/versions/latest/engine"
        assert server.http.get(route).content == embedded_server.http.get(route).content
