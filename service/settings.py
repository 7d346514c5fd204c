"""Settings, from `OCTAVO_*` environment variables."""

from pathlib import Path

from pydantic_settings import BaseSettings, SettingsConfigDict


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="OCTAVO_", env_ignore_empty=True)

    data: Path = Path("octavo-data")
    """The server's folder: the database, the blobs and scratch space."""
    url: str = "http://127.0.0.1:8000"
    """The server that `submit` and `pull` talk to."""
