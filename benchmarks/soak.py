"""The service under kills, fuzzing, large files and polling. `make soak` runs it, on both kinds of storage."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import sqlalchemy as sa

from benchmarks.polling import poll
from service.files import FileInfo
from service.pipeline.manifest import Manifest
from service.registry import tables, versions
from service.registry.database import open_database
from tests.support import models
from tests.support.chaos import run_chaos
from tests.support.cluster import Cluster
from tests.support.server import Server, wait_for

TOKEN = "s" * 24
LARGE = 2 << 30
STORED_JOBS = 10_000


class SignedIn(Server):
    """With a worker in the same process, and one version."""

    def __init__(self, folder, settings, files):
        super().__init__(folder, settings | {"OCTAVO_ADMIN_TOKEN": TOKEN, "OCTAVO_WORKER_TIMEOUT": "30"})
        self._files = files

    def start(self):
        super().start()
        self.http.headers["Authorization"] = f"Bearer {TOKEN}"
        self.first_job = self.published(self._files)["id"]
        self.manifest = Manifest.model_validate(self.http.get("/v1/models/shared/versions/1").json())
        self.database = open_database(self.settings.get("OCTAVO_DATABASE_URL") or self.data / "octavo.sqlite")

    def copy_first_job(self, ids, manifest):
        """Each copy has its stages, and a version."""
        jobs, stages = tables.jobs, tables.job_stages
        with self.database.begin() as connection:
            job = dict(connection.execute(jobs.select().where(jobs.c.id == self.first_job)).mappings().one())
            rows = connection.execute(sa.select(stages).where(stages.c.job_id == self.first_job)).mappings().all()
            del job["position"]
            connection.execute(jobs.insert(), [job | {"id": own, "name": manifest.name} for own in ids])
            connection.execute(stages.insert(), [{**row, "job_id": own} for own in ids for row in rows])
            for own in ids:
                versions.publish(connection, own, manifest)


def chaos(folder, settings, files):
    return run_chaos(folder, settings, files, jobs=50, kills=30, seed=1)


def fuzzing(folder, settings, files):
    with SignedIn(folder, settings, files) as server:
        # Mostly with names that exist, so that requests get past their 404.
        known = {"name": ["shared"], "ref": ["1", "latest"], "job_id": [server.first_job], "path": ["model.cache"]}
        config = "".join(f"[dictionaries.{name}]\nvalues = {json.dumps(values)}\n" for name, values in known.items())
        config += "[parameters]\n" + "".join(
            f'"path.{name}" = {{ dictionary = "{name}", probability = 0.8 }}\n' for name in known
        )
        (folder / "schemathesis.toml").write_text(config + '"query.wait" = 0\n')
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--seed", "1"]
        command += [
            "--checks",
            "not_a_server_error",
            "--max-examples",
            "50",
            "--no-color",
            "-H",
            f"Authorization: Bearer {TOKEN}",
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        counts = re.findall(
            r'^octavo_http_requests_total\{.*status="(\d)..".*\} (\d+)', server.http.get("/metrics").text, re.MULTILINE
        )
        if done.returncode:
            print(done.stdout[-6000:], file=sys.stderr)
        return {f"{kind}xx": sum(int(count) for own, count in counts if own == kind) for kind in "245"} | {
            "exit status": done.returncode
        }


def large_files(folder, settings, files):
    with SignedIn(folder, settings, files) as server:
        with (folder / "large").open("wb") as file:
            file.truncate(LARGE)
        with (folder / "large").open("rb") as file:
            job = server.http.post("/v1/jobs", data={"name": "large"}, files={"model": b"none", "dataset": file}).json()
        server.http.post(f"/v1/jobs/{job['id']}/cancel")
        # No model here is that large, so the upload is listed as one more file of a version.
        padded = server.manifest.files | {"padding": FileInfo(size=LARGE, sha256=job["uploads"]["dataset"]["sha256"])}
        server.copy_first_job(["padded"], server.manifest.model_copy(update={"name": "padded", "files": padded}))
        for route in ("files/padding", "archive"):
            with server.http.stream("GET", f"/v1/models/padded/versions/1/{route}") as response:
                assert sum(map(len, response.iter_bytes())) >= LARGE
        peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
        return {"peak MB": round(int(peak[1]) * 1024 / 1e6)}


def polling(folder, settings, files):
    with SignedIn(folder, settings, files) as server:
        ids = [f"copy{at}" for at in range(STORED_JOBS)]
        for at in range(0, STORED_JOBS, 100):
            server.copy_first_job(ids[at : at + 100], server.manifest.model_copy(update={"name": f"model{at}"}))
        nodes = "a = Conv<pads=[7,7,7,7]>(x, w) b = Relu(a) y = Conv<pads=[7,7,7,7]>(b, w)"
        heavy = models.graph(f"(float[1,64,64,64] x) => (float[1,64,64,64] y) {{ {nodes} }}", w=(64, 64, 15, 15))
        job_id = server.submit("running", *models.save(folder, heavy, {"x": models.noise(400, 64, 64, 64)})).json()[
            "id"
        ]
        wait_for(lambda: server.job(job_id)["stages"][1]["done"])
        found = poll(int(server.url.rpartition(":")[2]), TOKEN, job_id, ids)
        assert server.job(job_id)["state"] == "running"
        return found


def main():
    parts = {part.__name__: part for part in (chaos, fuzzing, large_files, polling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    wanted = parser.parse_args().parts
    with Cluster() as cluster:
        for name in wanted:
            for storage, settings in (("SQLite and a folder", {}), ("PostgreSQL and S3", cluster.settings())):
                with tempfile.TemporaryDirectory() as folder:
                    files = models.save(
                        Path(tempfile.mkdtemp(dir=folder)), models.classifier(), {"x": models.pictures(48)}
                    )
                    print(f"{name}, {storage}: {json.dumps(parts[name](Path(folder), settings, files))}", flush=True)


if __name__ == "__main__":
    main()
