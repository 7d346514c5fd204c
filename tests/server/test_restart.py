import os
import signal

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from service.registry.database import open_database
from service.registry.tables import metadata
from tests.support.jobs import refusal
from tests.support.server import Server, ignores, is_alive, octavo, wait_for


def running_child(server, job_id, stage):
    """The process of a stage, held still so that it cannot finish."""
    wait_for(lambda: server.job(job_id)["stages"][stage]["state"] == "running")
    (child,) = wait_for(server.children)
    # A child ignores SIGTERM once it has tied its life to the server's.
    wait_for(lambda: ignores(child, signal.SIGTERM))
    os.kill(child, signal.SIGSTOP)
    return child


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
def test_a_restart_loses_nothing_and_repeats_no_finished_stage(tmp_path, classifier_files, how):
    with Server(tmp_path) as server:
        first, second = (server.submit("kept", *classifier_files).json()["id"] for _ in range(2))
        child = running_child(server, first, 1)
        server.stop(how)
        wait_for(lambda: not is_alive(child))

        server.start()
        assert [server.job(job_id, 280)["version"] for job_id in (first, second)] == [1, 2]
        assert server.http.get(f"/v1/jobs/{first}/log").text.count("== graph ==") == 1
        engine = server.http.get("/v1/models/kept/versions/1/engine").content
        server.stop(how)

        server.start()
        assert server.http.get("/v1/models/kept/versions/1/engine").content == engine
        assert len(server.http.get("/v1/models/kept/versions").json()["items"]) == 2
        assert list((server.data / "octavo-scratch").iterdir()) == []


def test_a_stage_that_dies_fails_its_job_alone(server, classifier_files):
    job_id = server.submit("crash", *classifier_files).json()["id"]
    os.kill(running_child(server, job_id, 0), signal.SIGKILL)
    error = server.job(job_id, 280)["error"]
    assert (error["code"], error["stage"]) == ("stage_crashed", "graph")
    assert server.run_job("crash", *classifier_files)["version"] == 1


def test_a_second_server_on_the_same_folder_or_port_is_refused(server, tmp_path):
    same_folder = octavo("serve", "--port", "0", "--data", server.data)
    assert (same_folder.returncode, "Another Octavo server" in same_folder.stderr) == (1, True)
    same_port = octavo("serve", "--port", server.url.rsplit(":", 1)[1], "--data", tmp_path)
    assert (same_port.returncode, "--port" in same_port.stderr) == (1, True)


def test_the_migrations_make_the_tables_that_the_code_uses(tmp_path):
    with open_database(tmp_path / "db").connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_database_from_a_newer_release_is_left_alone(tmp_path):
    with open_database(tmp_path / "db").begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    assert "newer Octavo" in refusal(open_database, tmp_path / "db").message
