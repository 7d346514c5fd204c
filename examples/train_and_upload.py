"""A training pipeline's last step: train, freeze, upload, and wait for the verdict.

OCTAVO_URL=http://localhost:8000 python examples/train_and_upload.py
"""

import io
import os
import sys
import uuid

import httpx
import numpy as np


def trained_files() -> dict[str, tuple[str, bytes]]:
    """The form's files. Put your own training here."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import shapes_classifier

    print("Training a small TensorFlow classifier on generated shapes...", flush=True)
    files = {"model": ("shapes.pb", shapes_classifier.freeze(shapes_classifier.train()))}
    for field, count, seed in (("dataset", 512, 2), ("validation", 1000, 3)):
        images, labels = shapes_classifier.pictures(count, seed)
        np.savez(content := io.BytesIO(), image=images, labels=labels)
        files[field] = f"{field}.npz", content.getvalue()
    return files


def convert(http: httpx.Client, files: dict[str, tuple[str, bytes]]) -> dict:
    """The job, once it has succeeded. With your run's id as the key, repeating the upload makes no second job."""
    job = http.post(
        "/v1/jobs", data={"name": "shapes"}, files=files, headers={"Idempotency-Key": uuid.uuid4().hex}
    ).json()
    if "id" not in job:
        sys.exit(f"The upload was refused: {job['message']} {job['hint']}")
    print(f"Uploaded as job {job['id']}; waiting for it...", flush=True)
    while job["state"] in ("queued", "running"):
        job = http.get(f"/v1/jobs/{job['id']}", params={"wait": 30}).raise_for_status().json()
    if job["state"] != "succeeded":
        sys.exit(
            f"The job failed: {job['error']['message']} {job['error']['hint']}" if job["error"] else "It was cancelled."
        )
    return job


def show_accuracy(http: httpx.Client, job: dict) -> None:
    accuracy = http.get(f"/v1/jobs/{job['id']}/report").json()["accuracy"]
    (output,) = accuracy["outputs"]
    print(f"\nshapes version {job['version']}, on {accuracy['samples']} validation pictures:")
    print(f"  float accuracy  {output['top1_float']:.1%}")
    print(f"  INT8 accuracy   {output['top1']:.1%}  (simulated on CPU)")
    print(f"  INT8 share      {job['verdict']['int8_share']:.1%} of the multiply-adds")


def main() -> None:
    url, token = os.environ.get("OCTAVO_URL", "http://127.0.0.1:8000"), os.environ.get("OCTAVO_TOKEN")
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"} if token else {}, timeout=600) as http:
        show_accuracy(http, convert(http, trained_files()))


if __name__ == "__main__":
    main()
