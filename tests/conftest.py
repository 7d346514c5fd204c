import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import models
from tests.support.server import Server

settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus():
    if not os.environ.get("OCTAVO_CORPUS"):
        pytest.skip("OCTAVO_CORPUS does not name the corpus")
    return Path(os.environ["OCTAVO_CORPUS"]).resolve()


@pytest.fixture(scope="session")
def classifier_files(tmp_path_factory):
    """The paths of a small ONNX classifier and of data for it."""
    return models.save(tmp_path_factory.mktemp("classifier"), models.classifier(), {"x": models.pictures(48)})


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="session")
def published(server, classifier_files):
    """The finished job of version 1 of `shared`, which no test may add to."""
    return server.run_job("shared", *classifier_files, options={"accuracy": {"mode": "report"}})
