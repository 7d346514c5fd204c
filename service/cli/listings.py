"""Tables of what the server holds."""

from datetime import datetime
from typing import Any

from service.cli.display import show_table

_VERDICTS = {True: "kept", False: "MISSED", None: "not measured"}


def show_jobs(jobs: list[Any], as_json: bool) -> None:
    rows = [(job["id"], job["name"], job["state"], _when(job["created_at"]), _news(job)) for job in jobs]
    show_table(jobs, ("ID", "NAME", "STATE", "CREATED", ""), rows, as_json)


def show_models(models: list[Any], as_json: bool) -> None:
    show_table(models, ("NAME", "LATEST"), [(model["name"], model["latest"] or "") for model in models], as_json)


def show_versions(versions: list[Any], as_json: bool) -> None:
    rows = [
        (
            found["version"],
            f"{_VERDICTS[found['verdict']['passed']]} ({found['verdict']['measured_on']})",
            f"{found['verdict']['int8_share']:.0%}",
            ",".join(found["targets"]),
            ",".join(found["aliases"]),
            _when(found["created_at"]),
            f"withdrawn: {found['withdrawn']}"
            if found["withdrawn"]
            else " ".join(map("=".join, found["tags"].items())),
        )
        for found in versions
    ]
    show_table(versions, ("VERSION", "BUDGET", "INT8", "TARGETS", "ALIASES", "CREATED", ""), rows, as_json)


def show_aliases(aliases: list[Any], as_json: bool) -> None:
    rows = [(found["alias"], found["version"], _when(found["history"][0]["moved_at"])) for found in aliases]
    show_table(aliases, ("ALIAS", "VERSION", "MOVED"), rows, as_json)


def show_alias(alias: Any, as_json: bool) -> None:
    rows = [
        (
            alias["alias"] if at == 0 else "  before",
            move["version"] or "removed",
            _when(move["moved_at"]),
            move["moved_by"] or "",
        )
        for at, move in enumerate(alias["history"])
    ]
    show_table(alias, ("ALIAS", "VERSION", "MOVED", "BY"), rows, as_json)


def _news(job: Any) -> str:
    running = (f"{s['name']} {s['done']}/{s['total']}" for s in job["stages"] if s["state"] == "running")
    ending = job["error"]["code"] if job["error"] else f"version {job['version']}" if job["version"] else ""
    return str(ending or job["waiting"] or next(running, ""))


def _when(time: str) -> str:
    return f"{datetime.fromisoformat(time.replace('Z', '+00:00')).astimezone():%Y-%m-%d %H:%M}"
