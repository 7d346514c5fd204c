"""Tasks and workers, targets, aliases, tags, withdrawal, tokens, and the uses of blobs."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for name in ("workflow", "worker", "needs_target", "held_by", "idempotency_key"):
        op.add_column("jobs", sa.Column(name, sa.String))
    for name in ("tasks_done", "attempts"):
        op.add_column("jobs", sa.Column(name, sa.Integer, nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("files", sa.JSON))
    op.create_index("ix_jobs_idempotency_key", "jobs", ["idempotency_key"], unique=True)
    op.create_index("ix_jobs_name", "jobs", ["name"])
    op.add_column("versions", sa.Column("may_be_latest", sa.Boolean, nullable=False, server_default=sa.true()))
    op.add_column("versions", sa.Column("withdrawn_for", sa.String))
    op.create_table(
        "tags",
        sa.Column("name", sa.String, sa.ForeignKey("models.name"), primary_key=True),
        sa.Column("version", sa.Integer, primary_key=True),
        sa.Column("key", sa.String, primary_key=True),
        sa.Column("value", sa.String, nullable=False),
    )
    op.create_table(
        "alias_moves",
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("name", sa.String, sa.ForeignKey("models.name"), nullable=False, index=True),
        sa.Column("alias", sa.String, nullable=False),
        sa.Column("version", sa.Integer),
        sa.Column("moved_by", sa.String),
        sa.Column("moved_at", sa.DateTime, nullable=False),
    )
    op.create_table(
        "targets", sa.Column("name", sa.String, primary_key=True), sa.Column("machine", sa.JSON, nullable=False)
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("host", sa.String, nullable=False),
        sa.Column("target", sa.String),
        sa.Column("alive_until", sa.DateTime, nullable=False),
    )
    op.create_table(
        "tokens",
        sa.Column("sha256", sa.String, primary_key=True),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("scope", sa.String, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("revoked_at", sa.DateTime),
    )
    op.create_table(
        "blob_uses",
        sa.Column("sha256", sa.String, primary_key=True),
        sa.Column("filename", sa.String),
        sa.Column("used_at", sa.DateTime, nullable=False),
    )
