"""Numbered, immutable versions of each model name."""

import re
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa
from sqlalchemy.dialects.sqlite import insert

from service.errors import OctavoError, listing, nearest
from service.pipeline.manifest import Manifest
from service.registry.tables import models, now, versions


@dataclass(frozen=True)
class Version:
    number: int
    job_id: str
    manifest_json: str
    """Kept as text, so that it is served byte for byte as it was published."""
    created_at: datetime

    @property
    def manifest(self) -> Manifest:
        return Manifest.model_validate_json(self.manifest_json)


def publish(connection: sa.Connection, job_id: str, manifest: Manifest) -> int:
    """Gives the next number to a manifest whose files are all stored. Repeating it changes nothing."""
    if earlier := of_job(connection, job_id):
        return earlier.number
    count_up = insert(models).values(name=manifest.name, last_version=1)
    count_up = count_up.on_conflict_do_update([models.c.name], set_={"last_version": models.c.last_version + 1})
    number: int = connection.execute(count_up.returning(models.c.last_version)).scalar_one()
    connection.execute(
        versions.insert().values(
            name=manifest.name,
            version=number,
            job_id=job_id,
            passed=manifest.verdict.passed,
            manifest=manifest.model_copy(update={"version": number}).to_json(),
            created_at=now(),
        )
    )
    return number


def of_job(connection: sa.Connection, job_id: str) -> Version | None:
    return next(iter(_select(connection, versions.c.job_id == job_id)), None)


def latest_number(connection: sa.Connection, name: str) -> int:
    """The newest version, passing over those that missed their budget if an earlier one kept it."""
    newest = sa.select(sa.func.max(versions.c.version)).where(versions.c.name == name)
    if connection.scalar(newest.where(versions.c.passed.is_(True))):
        newest = newest.where(versions.c.passed.is_not(False))
    if (number := connection.scalar(newest)) is None:
        likely = nearest(name, connection.scalars(sa.select(models.c.name)))
        hint = f"Did you mean {listing(likely)}?" if likely else "A model is listed once a job for it succeeds."
        raise OctavoError("not_found", f"There is no model named {name!r}.", hint)
    return int(number)


def resolve(connection: sa.Connection, name: str, ref: str) -> Version:
    latest = latest_number(connection, name)
    number = latest if ref == "latest" else int(ref) if re.fullmatch("[0-9]{1,9}", ref) else 0
    for version in _select(connection, versions.c.name == name, versions.c.version == number):
        return version
    raise OctavoError("not_found", f"{name} has no version {ref!r}.", f"Use a number, or latest (now {latest}).")


def newest_first(connection: sa.Connection, name: str, before: int | None, limit: int) -> list[Version]:
    latest_number(connection, name)
    older = sa.true() if before is None else versions.c.version < before
    return _select(connection, versions.c.name == name, older, limit=limit)


def model_names(connection: sa.Connection, after: str, limit: int) -> list[str]:
    query = sa.select(models.c.name).where(models.c.name > after).order_by(models.c.name).limit(limit)
    return list(connection.scalars(query))


def _select(connection: sa.Connection, *conditions: sa.ColumnElement[bool], limit: int = 1) -> list[Version]:
    query = versions.select().where(*conditions).order_by(versions.c.version.desc()).limit(limit)
    return [Version(row.version, row.job_id, row.manifest, row.created_at) for row in connection.execute(query)]
