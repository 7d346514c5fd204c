"""Numbered, immutable versions of each model name."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from service.errors import OctavoError, listing, nearest
from service.pipeline.manifest import Manifest
from service.registry.database import upsert
from service.registry.tables import models, now, versions

_OF_JOBS = versions.select().where(versions.c.job_id.in_(sa.bindparam("ids", expanding=True)))


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    job_id: str
    manifest_json: str
    """Kept as text, so that it is served byte for byte as it was published."""
    created_at: datetime
    withdrawn_for: str | None

    @property
    def manifest(self) -> Manifest:
        """Shared between callers, so copy it before changing it."""
        return _parsed(self.manifest_json)

    def require_standing(self) -> "Version":
        if self.withdrawn_for is not None:
            message = f"Version {self.number} of {self.name} was withdrawn: {self.withdrawn_for}"
            raise OctavoError("withdrawn", message, "Use another version, or have an admin reinstate it.")
        return self


@lru_cache(maxsize=512)
def _parsed(manifest_json: str) -> Manifest:
    return Manifest.model_validate_json(manifest_json)


def publish(connection: sa.Connection, job_id: str, manifest: Manifest) -> int:
    """Gives the next number to a manifest whose files are all stored."""
    count_up = upsert(connection, models).values(name=manifest.name, last_version=1)
    count_up = count_up.on_conflict_do_update(index_elements=["name"], set_={"last_version": models.c.last_version + 1})
    number: int = connection.execute(count_up.returning(models.c.last_version)).scalar_one()
    connection.execute(
        versions.insert().values(
            name=manifest.name,
            version=number,
            job_id=job_id,
            passed=manifest.verdict.passed,
            manifest=manifest.model_copy(update={"version": number}).to_json(),
            created_at=now(),
            may_be_latest=manifest.parent in (None, latest_number(connection, manifest.name)),
        )
    )
    return number


def lock_model(connection: sa.Connection, name: str) -> None:
    """Until the transaction ends, nobody else changes its versions or aliases."""
    connection.execute(models.update().where(models.c.name == name).values(name=name))
    require_model(connection, name)


def require_model(connection: sa.Connection, name: str) -> None:
    if connection.scalar(sa.select(models.c.name).where(models.c.name == name)) is None:
        likely = nearest(name, connection.scalars(sa.select(models.c.name)))
        hint = f"Did you mean {listing(likely)}?" if likely else "A model is listed once a job for it succeeds."
        raise OctavoError("not_found", f"There is no model named {name!r}.", hint)


def latest_number(connection: sa.Connection, name: str) -> int | None:
    """The newest that stands, passing over those that missed their budget if another kept it."""
    newest = sa.select(sa.func.max(versions.c.version)).where(versions.c.name == name)
    if connection.scalar(newest.where(versions.c.passed.is_(True))):
        newest = newest.where(versions.c.passed.is_not(False))
    number: int | None = connection.scalar(newest.where(versions.c.may_be_latest, versions.c.withdrawn_for.is_(None)))
    return number


def numbered(connection: sa.Connection, name: str, number: int) -> Version | None:
    return next(iter(select(connection, versions.c.name == name, versions.c.version == number)), None)


def of_jobs(connection: sa.Connection, job_ids: Collection[str]) -> dict[str, Version]:
    return {row.job_id: _version(row) for row in (connection.execute(_OF_JOBS, {"ids": job_ids}) if job_ids else ())}


def set_withdrawal(connection: sa.Connection, version: Version, reason: str | None) -> None:
    """With no reason, it stands again."""
    own = versions.c.name == version.name, versions.c.version == version.number
    connection.execute(versions.update().where(*own).values(withdrawn_for=reason))


def model_names(connection: sa.Connection, after: str, limit: int) -> list[str]:
    query = sa.select(models.c.name).where(models.c.name > after).order_by(models.c.name).limit(limit)
    return list(connection.scalars(query))


def select(connection: sa.Connection, *conditions: sa.ColumnElement[bool], limit: int | None = None) -> list[Version]:
    """Newest first."""
    rows = connection.execute(versions.select().where(*conditions).order_by(versions.c.version.desc()).limit(limit))
    return list(map(_version, rows))


def _version(row: sa.Row[Any]) -> Version:
    return Version(row.name, row.version, row.job_id, row.manifest, row.created_at, row.withdrawn_for)
