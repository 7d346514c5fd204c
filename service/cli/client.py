"""Talks to an Octavo server."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import quote

import httpx

from service.cli.display import tell
from service.errors import Failure, OctavoError
from service.jobs.schemas import Job
from service.settings import read_settings

Result = TypeVar("Result")
_HINT = "Start one with `octavo serve`, or set OCTAVO_URL to where it runs."
_PASSING = ("server_unreachable", "unavailable")
_SECONDS_TO_OUTLAST_A_RESTART = 120
_SECONDS_TO_START = 3
_LARGEST_PAGE = 500


class Client:
    """A route is given as its parts after /v1, each of which is quoted."""

    def __init__(self, url: str, token: str | None) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/")
        headers = {b"Authorization": f"Bearer {token.strip()}".encode(errors="replace")} if token else {}
        # The server answers an upload only after it has stored it.
        self._http = httpx.Client(timeout=httpx.Timeout(600, connect=10), headers=headers)
        self._was_reached = False

    @classmethod
    def from_settings(cls) -> "Client":
        settings = read_settings()
        return cls(settings.url, settings.token.get_secret_value() if settings.token else None)

    def url(self, route: Sequence[str]) -> str:
        return f"{self._url}/v1/" + "/".join(quote(part, safe="", errors="replace") for part in route)

    def call(self, method: str, *route: str, **arguments: Any) -> Any:
        response = self.fetch(method, *route, **arguments)
        try:
            return response.json()
        except ValueError:
            raise self._stranger(response) from None

    def fetch(self, method: str, *route: str, **arguments: Any) -> httpx.Response:
        with self.stream(method, *route, **arguments) as response:
            response.read()
        return response

    def items(self, route: Sequence[str], limit: int, **filters: str | None) -> list[Any]:
        found, query = list[Any](), {name: value for name, value in filters.items() if value is not None}
        while len(found) < limit:
            page = self.call("GET", *route, params={**query, "limit": min(limit - len(found), _LARGEST_PAGE)})
            found += page["items"]
            if page["next"] is None:
                break
            query["cursor"] = page["next"]
        return found

    def start(self, route: Sequence[str], **arguments: Any) -> Job:
        """A request that makes a job. The key keeps a repeated one from making a second."""
        headers = {"Idempotency-Key": secrets.token_hex(16)}
        return Job.model_validate(self.patiently(lambda: self.call("POST", *route, headers=headers, **arguments)))

    def greet(self) -> None:
        """A wrong token or address should not cost a whole upload. A server that is just starting gets a moment."""
        for _ in range(_SECONDS_TO_START * 4):
            try:
                self.call("GET", "me")
                return
            except OctavoError as error:
                if not isinstance(error.__cause__, httpx.ConnectError):
                    raise
            time.sleep(0.25)
        self.call("GET", "me")

    def job(self, job_id: str, wait: float = 0) -> Job:
        return Job.model_validate(self.patiently(lambda: self.call("GET", "jobs", job_id, params={"wait": wait})))

    def patiently(self, action: Callable[[], Result]) -> Result:
        """Outlasts a restart of a server that has answered before."""
        deadline = None
        while True:
            try:
                return action()
            except OctavoError as error:
                if (
                    error.failure.code not in _PASSING
                    or not self._was_reached
                    or (deadline and time.monotonic() > deadline)
                ):
                    raise
                if deadline is None:
                    tell(f"warning: {error} Trying again.")
                    deadline = time.monotonic() + _SECONDS_TO_OUTLAST_A_RESTART
            time.sleep(1)

    @contextmanager
    def stream(self, method: str, *route: str, **arguments: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, self.url(route), **arguments) as response:
                if not response.is_success:
                    raise self._refusal(response)
                self._was_reached = True
                yield response
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise OctavoError(
                "server_unreachable", f"No answer from {self._url}: {str(error).rstrip('.')}.", _HINT
            ) from error

    def _refusal(self, response: httpx.Response) -> OctavoError:
        try:
            return OctavoError.of(Failure.model_validate_json(response.read()))
        except ValueError:
            if response.status_code == 413:
                return OctavoError("too_large", f"A proxy before {self._url} refuses the upload.", "Raise its limit.")
            return self._stranger(response)

    def _stranger(self, response: httpx.Response) -> OctavoError:
        message = f"{self._url} answered {response.status_code}, and not as an Octavo server does."
        return OctavoError("server_unreachable", message, _HINT)


def file_route(name: str, ref: object, path: str) -> list[str]:
    return ["models", name, "versions", str(ref), "files", *path.split("/")]
