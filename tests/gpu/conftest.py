from functools import partial

import pytest

from tests.support import gpus, models
from tests.support.jobs import convert


@pytest.fixture(scope="session")
def version(tmp_path_factory):
    """A classifier with only an RTX engine."""
    return convert(tmp_path_factory.mktemp("version"), models.classifier(), {"x": models.pictures(96)}, targets="rtx")


@pytest.fixture
def gpu(monkeypatch, tmp_path, version):
    """Call it with the doubles' settings."""
    monkeypatch.setenv("OCTAVO_CACHE", str(tmp_path / "timings"))
    yield partial(gpus.install, monkeypatch)
    if not gpus.IS_REAL:
        gpus.forget()
