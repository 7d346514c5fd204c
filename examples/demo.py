"""The main job from start to end: train, freeze, upload, wait, download. Run it with `make demo`."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np

FOLDER = Path("build/demo")


def write_model_and_data() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import shapes_classifier

    print("Training a small TensorFlow classifier on generated shapes...", flush=True)
    (FOLDER / "shapes.pb").write_bytes(shapes_classifier.freeze(shapes_classifier.train()))
    for name, count, seed in (("calibration", 512, 2), ("validation", 1000, 3)):
        images, labels = shapes_classifier.pictures(count, seed)
        np.savez(FOLDER / f"{name}.npz", image=images, labels=labels)


def free_port() -> int:
    try:
        probe = socket.create_server(("127.0.0.1", 8000))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        return probe.getsockname()[1]


def wait_until_up(http: httpx.Client, server: subprocess.Popen) -> None:
    while server.poll() is None:
        try:
            http.get("/healthz")
        except httpx.TransportError:
            time.sleep(0.2)
        else:
            return
    sys.exit("The server did not start.")


def run_job(http: httpx.Client) -> None:
    names = {"model": "shapes.pb", "dataset": "calibration.npz", "validation": "validation.npz"}
    files = {field: (name, (FOLDER / name).read_bytes()) for field, name in names.items()}
    job = http.post("/v1/jobs", data={"name": "shapes"}, files=files).raise_for_status().json()
    print(f"Uploaded as job {job['id']}; waiting for it...", flush=True)
    while job["state"] in ("queued", "running"):
        job = http.get(f"/v1/jobs/{job['id']}", params={"wait": 30}).json()
    if job["error"]:
        sys.exit(f"The job failed: {job['error']['message']} {job['error']['hint']}")

    engine = http.get(f"/v1/models/shapes/versions/{job['version']}/engine").raise_for_status()
    (FOLDER / "shapes.plan").write_bytes(engine.content)
    accuracy = http.get(f"/v1/jobs/{job['id']}/report").json()["accuracy"]
    (output,) = accuracy["outputs"]
    print(f"\nshapes version {job['version']}, on {accuracy['samples']} validation pictures:")
    print(f"  float accuracy  {output['top1_float']:.1%}")
    print(f"  INT8 accuracy   {output['top1']:.1%}  (simulated on CPU)")
    print(f"  INT8 share      {job['verdict']['int8_share']:.1%} of the multiply-adds")
    print(f"Engine: {FOLDER / 'shapes.plan'}, {len(engine.content):,} bytes (built, not run on a GPU)")
    print(f"  {engine.headers['Octavo-Loads-On']}")


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    write_model_and_data()
    port = free_port()
    octavo = Path(sys.executable).with_name("octavo")
    with subprocess.Popen([octavo, "serve", "--port", str(port), "--data", FOLDER / "data"]) as server:
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http:
                wait_until_up(http, server)
                run_job(http)
            if sys.stdin.isatty() and sys.stdout.isatty():
                print(f"\nThe server stays up: see http://127.0.0.1:{port}/docs. Ctrl-C stops it.")
                server.wait()
        except KeyboardInterrupt:
            pass
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
