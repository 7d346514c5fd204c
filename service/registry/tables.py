"""The tables as they are today. A change here needs a revision in migrations/versions."""

from datetime import datetime, timezone

import sqlalchemy as sa


class UtcTime(sa.TypeDecorator[datetime]):
    """SQLite forgets time zones, so times are stored in UTC without one."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(timezone.utc).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=timezone.utc)


def now() -> datetime:
    return datetime.now(timezone.utc)


metadata = sa.MetaData()

jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("id", sa.String, nullable=False, unique=True),
    sa.Column("name", sa.String, nullable=False),
    sa.Column("state", sa.String, nullable=False, index=True),
    sa.Column("submission", sa.JSON, nullable=False),
    sa.Column("error", sa.JSON),
    sa.Column("report_sha256", sa.String),
    sa.Column("created_at", UtcTime, nullable=False),
    sa.Column("finished_at", UtcTime),
)

job_stages = sa.Table(
    "job_stages",
    metadata,
    sa.Column("job_id", sa.ForeignKey("jobs.id"), primary_key=True),
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("state", sa.String, nullable=False),
    sa.Column("done", sa.Integer, nullable=False),
    sa.Column("total", sa.Integer, nullable=False),
    sa.Column("activity", sa.String, nullable=False),
    sa.Column("seconds", sa.Float),
    sa.Column("warnings", sa.JSON, nullable=False),
)

job_log = sa.Table(
    "job_log",
    metadata,
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("job_id", sa.ForeignKey("jobs.id"), nullable=False, index=True),
    sa.Column("text", sa.Text, nullable=False),
)

models = sa.Table(
    "models",
    metadata,
    sa.Column("name", sa.String, primary_key=True),
    # Counted here, and not from the versions, so that a number can never be given out twice.
    sa.Column("last_version", sa.Integer, nullable=False),
)

versions = sa.Table(
    "versions",
    metadata,
    sa.Column("name", sa.ForeignKey("models.name"), primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True),
    sa.Column("job_id", sa.ForeignKey("jobs.id"), nullable=False, unique=True),
    sa.Column("passed", sa.Boolean),
    sa.Column("manifest", sa.Text, nullable=False),
    sa.Column("created_at", UtcTime, nullable=False),
)
