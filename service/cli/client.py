"""Talks to an Octavo server."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from service.errors import Failure, OctavoError
from service.files import CHUNK
from service.jobs.schemas import Job
from service.pipeline.manifest import MANIFEST
from service.pipeline.options import Options
from service.pipeline.report import Report

_HINT = "Start one with `octavo serve`, or set OCTAVO_URL to where it runs."


class Client:
    def __init__(self, url: str) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        # The server answers an upload only after it has stored it.
        self._http = httpx.Client(timeout=httpx.Timeout(600, connect=10))

    def submit(self, name: str, options: Options, **paths: Path | None) -> Job:
        with ExitStack() as stack:
            files = {field: (path.name, stack.enter_context(path.open("rb"))) for field, path in paths.items() if path}
            fields = {"name": name, "options": options.model_dump_json(exclude_unset=True)}
            return Job.model_validate_json(self._read("POST", "/v1/jobs", data=fields, files=files))

    def job(self, job_id: str, wait: float = 0) -> Job:
        return Job.model_validate_json(self._read("GET", f"/v1/jobs/{job_id}", params={"wait": wait}))

    def report(self, job_id: str) -> Report:
        return Report.model_validate_json(self._read("GET", f"/v1/jobs/{job_id}/report"))

    def manifest_json(self, name: str, ref: str) -> bytes:
        return b"".join(self.file(name, ref, MANIFEST))

    def file(self, name: str, ref: str, path: str) -> Iterator[bytes]:
        with self._request("GET", f"{files_route(name, ref)}/{quote(path)}") as response:
            yield from response.iter_bytes(CHUNK)

    def _read(self, method: str, route: str, **arguments: Any) -> bytes:
        with self._request(method, route, **arguments) as response:
            return response.read()

    @contextmanager
    def _request(self, method: str, route: str, **arguments: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, self.url + route, **arguments) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise OctavoError("server_unreachable", f"No answer from {self.url}: {error}.", _HINT) from error

    def _refusal(self, response: httpx.Response) -> OctavoError:
        try:
            return OctavoError.of(Failure.model_validate_json(response.read()))
        except ValueError:
            message = f"{self.url} answered {response.status_code}, and not as an Octavo server does."
            return OctavoError("server_unreachable", message, _HINT)


def files_route(name: str, ref: str) -> str:
    return f"/v1/models/{quote(name, safe='')}/versions/{quote(ref, safe='')}/files"
