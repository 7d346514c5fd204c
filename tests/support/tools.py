"""The programs that some tests need. `.ci/run` installs them all, and then none may be missing."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def tool(name):
    folders = [ROOT / "build/tools/bin", ROOT / "build/tools/lib/docker/cli-plugins", os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(map(str, folders))) or missing(f"{name} is not installed")


def missing(reason):
    (pytest.fail if os.environ.get("OCTAVO_TEST_EVERYTHING") else pytest.skip)(f"{reason}; .ci/run shows how to get it")
