"""Submits jobs while servers, workers and stages are killed, and then checks that nothing was lost or doubled."""

import hashlib
import io
import json
import os
import random
import re
import signal
import tarfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx

from tests.support.server import Server

_STAGES = ["graph", "calibrate", "finalize"]


def run_chaos(folder, settings, files, *, jobs, kills, seed):
    """Returns the counts. It raises AssertionError if a promise was broken."""
    dice, killed, is_cluster = random.Random(seed), Counter(), bool(settings)
    with ExitStack() as stack:
        api = stack.enter_context(Server(folder / "api0", settings, *["--no-worker"] * is_cluster))
        apis = [api, *([stack.enter_context(Server(folder / "api1", settings, "--no-worker"))] if is_cluster else [])]
        workers = [stack.enter_context(api.worker(f"worker{at}")) for at in range(1 + is_cluster)]
        thread = stack.enter_context(ThreadPoolExecutor(1))
        submitting = thread.submit(_submit_all, apis, files, jobs, random.Random(seed + 1))
        while killed.total() < kills:
            time.sleep(dice.uniform(0.3, 2.5))
            kind = dice.choice(["server", "worker", "stage"])
            if kind != "stage":
                (victim := dice.choice(apis if kind == "server" else workers)).stop(signal.SIGKILL)
                if kind == "worker" and is_cluster and dice.random() < 0.5:  # it comes back as another machine
                    victim.env["OCTAVO_DATA"] = str(folder / f"machine{killed.total()}")
                victim.start()
                killed[kind] += 1
            elif stages := [pid for owner in (api, *workers) for pid in owner.children()]:
                with suppress(ProcessLookupError):
                    os.kill(dice.choice(stages), signal.SIGKILL)
                    killed[kind] += 1
        accepted = submitting.result()
        unfinished = sum(api.job(job_id)["finished_at"] is None for job_id in accepted)
        ended = [api.job(job_id, wait=280) for job_id in accepted]
        return {
            "jobs": jobs,
            "unfinished at the last kill": unfinished,
            "kills": dict(killed),
            **_verify(api, ended, killed["stage"]),
        }


def _submit_all(apis, files, count, dice):
    """Each is sent twice with one key, as a client that lost the answer would."""
    accepted = []
    for number in range(count):
        ids = set()
        for _ in range(2):
            while (response := _try_submit(dice.choice(apis), files, number)) is None:
                time.sleep(0.2)
            assert response.status_code == 202, response.text
            ids.add(response.json()["id"])
        assert len(ids) == 1
        accepted += ids
        time.sleep(dice.uniform(0, 1.5))
    return accepted


def _try_submit(api, files, number):
    with suppress(httpx.TransportError):
        return api.submit("chaos", *files, {"targets": "rtx-sm86"}, headers={"Idempotency-Key": f"chaos-{number}"})


def _verify(api, ended, stages_killed):
    assert len(api.http.get("/v1/jobs", params={"limit": 500}).json()["items"]) == len(ended)
    failed = [job for job in ended if job["state"] != "succeeded"]
    assert [
        job for job in failed if not job["error"] or "signal 9" not in job["error"]["message"] or job["version"]
    ] == []
    assert len(failed) <= stages_killed
    numbers = {job["version"]: job["id"] for job in ended if job not in failed}
    listed = api.http.get("/v1/models/chaos/versions", params={"limit": 500}).json().get("items", [])
    assert {item["version"]: item["job_id"] for item in listed} == numbers
    assert sorted(numbers) == list(range(1, len(ended) - len(failed) + 1))
    for number in numbers:
        with tarfile.open(
            fileobj=io.BytesIO(api.http.get(f"/v1/models/chaos/versions/{number}/archive").content)
        ) as tar:
            for name, file in json.load(tar.extractfile("manifest.json"))["files"].items():
                assert hashlib.sha256(tar.extractfile(name).read()).hexdigest() == file["sha256"]
    repeats = 0
    for job in ended:
        started = re.findall(r"^== (\w+) ==$", api.http.get(f"/v1/jobs/{job['id']}/log").text, re.MULTILINE)
        assert started == sorted(started, key=_STAGES.index), "a finished stage ran again"
        repeats += len(started) - len(set(started))
    assert api.octavo("check").returncode == 0
    return {"versions": len(numbers), "clear failures": len(failed), "interrupted stages done again": repeats}
