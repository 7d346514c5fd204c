"""Jobs, their stages and logs, models and versions."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("state", sa.String, nullable=False, index=True),
        sa.Column("submission", sa.JSON, nullable=False),
        sa.Column("error", sa.JSON),
        sa.Column("report_sha256", sa.String),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("finished_at", sa.DateTime),
    )
    op.create_table(
        "job_stages",
        sa.Column("job_id", sa.String, sa.ForeignKey("jobs.id"), primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("state", sa.String, nullable=False),
        sa.Column("done", sa.Integer, nullable=False),
        sa.Column("total", sa.Integer, nullable=False),
        sa.Column("activity", sa.String, nullable=False),
        sa.Column("seconds", sa.Float),
        sa.Column("warnings", sa.JSON, nullable=False),
    )
    op.create_table(
        "job_log",
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("job_id", sa.String, sa.ForeignKey("jobs.id"), nullable=False, index=True),
        sa.Column("text", sa.Text, nullable=False),
    )
    op.create_table(
        "models", sa.Column("name", sa.String, primary_key=True), sa.Column("last_version", sa.Integer, nullable=False)
    )
    op.create_table(
        "versions",
        sa.Column("name", sa.String, sa.ForeignKey("models.name"), primary_key=True),
        sa.Column("version", sa.Integer, primary_key=True),
        sa.Column("job_id", sa.String, sa.ForeignKey("jobs.id"), nullable=False, unique=True),
        sa.Column("passed", sa.Boolean),
        sa.Column("manifest", sa.Text, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
    )
