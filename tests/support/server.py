"""A real `octavo serve` on a free loopback port, and the real `octavo` command."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx

OCTAVO = Path(sys.executable).with_name("octavo")


def octavo(*arguments, url=None, cwd=None, env=None):
    environment = {**os.environ, "OCTAVO_URL": url or "", **(env or {})}
    command = [OCTAVO, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd, timeout=600)


def wait_for(find, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


class Server:
    def __init__(self, folder):
        self.data, self._log = folder / "data", folder / "server.log"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen([OCTAVO, "serve", "--port", "0", "--data", self.data], stderr=log)
        self.url = wait_for(self._address)[0]
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)

    def _address(self):
        assert self.process.poll() is None, self._log.read_text()
        return re.search(r"http://127\.0\.0\.1:\d+", self._log.read_text())

    def stop(self, how=signal.SIGTERM):
        self.http.close()
        self.process.send_signal(how)
        return self.process.wait(60)

    def children(self):
        threads = Path(f"/proc/{self.process.pid}/task").iterdir()
        statuses = (path for path in Path("/proc").glob("[0-9]*/status"))
        parents = {f"PPid:\t{thread.name}\n" for thread in threads}
        return [int(path.parent.name) for path in statuses if any(p in process_status(path) for p in parents)]

    def submit(self, name, model, dataset, options=None):
        files = {"model": (model.name, model.read_bytes()), "dataset": (dataset.name, dataset.read_bytes())}
        return self.http.post("/v1/jobs", data={"name": name, "options": json.dumps(options or {})}, files=files)

    def job(self, job_id, wait=0):
        return self.http.get(f"/v1/jobs/{job_id}", params={"wait": wait}).json()

    def run_job(self, *arguments, **keywords):
        return self.job(self.submit(*arguments, **keywords).json()["id"], wait=280)


def process_status(path):
    try:
        return path.read_text()
    except OSError:
        return ""


def is_alive(pid):
    status = process_status(Path(f"/proc/{pid}/status"))
    return bool(status) and "State:\tZ" not in status


def ignores(pid, number):
    mask = re.search(r"SigIgn:\t(\w+)", process_status(Path(f"/proc/{pid}/status")))
    return bool(mask and int(mask[1], 16) >> (number - 1) & 1)
