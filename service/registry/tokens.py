"""Bearer tokens. They are long and random, so a plain SHA-256 is enough to hide them."""

import hashlib
import re
import secrets
from datetime import datetime
from typing import Literal, get_args

import sqlalchemy as sa
from pydantic import BaseModel

from service.errors import OctavoError, listing
from service.registry.database import upsert
from service.registry.tables import now, tokens

Scope = Literal["read", "submit", "admin"]
SCOPES: tuple[Scope, ...] = get_args(Scope)
_FROM_SETTINGS = "OCTAVO_ADMIN_TOKEN"
_STANDS = tokens.c.revoked_at.is_(None)
_BY_DIGEST = tokens.select().where(tokens.c.sha256 == sa.bindparam("digest"), _STANDS)
_ANY = sa.select(tokens.c.name).limit(1)


class Token(BaseModel):
    name: str
    scope: Scope
    created_at: datetime
    revoked_at: datetime | None


def create(connection: sa.Connection, name: str, scope: Scope) -> str:
    """The secret, which cannot be had again."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,62}", name):
        hint = "Use letters, digits, dots, dashes, underscores and @."
        raise OctavoError("invalid_request", f"{name[:100]!r} cannot be a token's name.", hint)
    if connection.scalar(_ANY.where(tokens.c.name == name, _STANDS)):
        raise OctavoError("conflict", f"There is a token named {name}.", "Revoke it first, or choose another name.")
    secret = f"octavo_{secrets.token_urlsafe(32)}"
    connection.execute(tokens.insert().values(sha256=_digest(secret), name=name, scope=scope, created_at=now()))
    return secret


def adopt_admin(connection: sa.Connection, secret: str) -> None:
    """Makes it the one token that came from the settings. If it was revoked, it stays so."""
    if not re.fullmatch(r"[!-~]{24,}", secret := secret.strip()):
        message = f"{_FROM_SETTINGS} needs 24 or more ASCII characters, and no spaces."
        raise OctavoError("invalid_settings", message, "Make one with `openssl rand -hex 24`.")
    new = upsert(connection, tokens).values(
        sha256=_digest(secret), name=_FROM_SETTINGS, scope="admin", created_at=now()
    )
    # Only a new one retires the others, or a server with the old setting would revoke its successor.
    if connection.scalar(new.on_conflict_do_nothing().returning(tokens.c.name)):
        others = tokens.c.name == _FROM_SETTINGS, tokens.c.sha256 != _digest(secret), _STANDS
        connection.execute(tokens.update().where(*others).values(revoked_at=now()))


def revoke(connection: sa.Connection, name: str) -> None:
    if not connection.execute(tokens.update().where(tokens.c.name == name, _STANDS).values(revoked_at=now())).rowcount:
        standing = listing((token.name for token in all_tokens(connection) if token.revoked_at is None), 20)
        raise OctavoError("not_found", f"There is no token named {name[:100]!r}.", f"The tokens are {standing}.")


def all_tokens(connection: sa.Connection) -> list[Token]:
    rows = connection.execute(tokens.select().order_by(tokens.c.created_at))
    return [Token.model_validate(row, from_attributes=True) for row in rows]


def find(connection: sa.Connection, secret: str) -> Token | None:
    row = connection.execute(_BY_DIGEST, {"digest": _digest(secret)}).first()
    return None if row is None else Token.model_validate(row, from_attributes=True)


def were_ever_made(connection: sa.Connection) -> bool:
    """Revoking the last token must not open the server to everyone."""
    return connection.scalar(_ANY) is not None


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
