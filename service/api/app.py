"""The FastAPI application."""

from importlib import metadata

import sqlalchemy as sa
from fastapi import FastAPI

from service.api import job_routes, model_routes, problems
from service.api.context import Context
from service.api.schemas import Health
from service.registry.tables import jobs


def create_app(context: Context) -> FastAPI:
    app = FastAPI(
        title="Octavo",
        version=metadata.version("octavo"),
        summary="A frozen model and sample data in, a measured TensorRT INT8 engine out.",
        redoc_url=None,
        responses={"4XX": {"model": problems.Problem, "description": f"An error, as {problems.MEDIA_TYPE}"}},
    )
    app.state.context = context
    problems.install(app)
    app.include_router(job_routes.router)
    app.include_router(model_routes.router)

    @app.get("/healthz", tags=["health"])
    async def is_alive() -> Health:
        return Health()

    @app.get("/readyz", tags=["health"])
    def is_ready() -> Health:
        """Whether the database answers."""
        with context.storage.database.connect() as connection:
            connection.execute(sa.select(jobs.c.id).limit(1))
        return Health()

    return app
