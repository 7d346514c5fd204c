"""The tests here run on SQLite with a folder, and on PostgreSQL with S3."""

import pytest

from tests.support.server import Server


@pytest.fixture(params=["embedded", "cluster"])
def backend(request):
    return request.param


@pytest.fixture
def settings(request, backend):
    """For a new, empty service."""
    return request.getfixturevalue("cluster").settings() if backend == "cluster" else {}


@pytest.fixture(scope="session")
def cluster_server(tmp_path_factory, cluster):
    with (
        Server(tmp_path_factory.mktemp("api"), cluster.settings(), "--no-worker") as api,
        api.worker("worker") as worker,
    ):
        api.stage_owner = worker
        yield api


@pytest.fixture
def server(request, backend):
    return request.getfixturevalue(f"{backend}_server")
