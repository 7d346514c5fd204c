"""Prometheus metrics: this process's requests, and the state of the whole service from the database."""

import contextlib
from collections import Counter as Tally
from collections.abc import Iterator
from typing import get_args

import sqlalchemy as sa
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from service.jobs import workers
from service.jobs.schemas import UNFINISHED, State
from service.registry.database import OUTAGES
from service.registry.tables import job_stages, jobs, now, versions

_METHODS = ("DELETE", "GET", "HEAD", "PATCH", "POST", "PUT")


class Metrics(Collector):
    def __init__(self, database: sa.Engine) -> None:
        self._database, self._registry = database, (registry := CollectorRegistry())
        self._requests = Counter(
            "octavo_http_requests", "Requests answered.", ["method", "route", "status"], registry=registry
        )
        self._seconds = Histogram("octavo_http_request_seconds", "Time to answer.", ["route"], registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def count(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(method if method in _METHODS else "other", route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        found: list[Metric] = []
        with contextlib.suppress(*OUTAGES), self._database.connect() as connection:
            found = list(_from_database(connection))
        yield GaugeMetricFamily("octavo_database_up", "Whether the database answers.", bool(found))
        yield from found


def _from_database(connection: sa.Connection) -> Iterator[Metric]:
    counts = dict(connection.execute(sa.select(jobs.c.state, sa.func.count()).group_by(jobs.c.state)).all())
    by_state = GaugeMetricFamily("octavo_jobs", "Jobs in each state.", labels=["state"])
    for state in get_args(State):
        by_state.add_metric([state], counts.get(state, 0))
    by_target = GaugeMetricFamily("octavo_workers", "Live workers. General ones have no target.", labels=["target"])
    for target, count in {"": 0, **Tally(worker.target or "" for worker in workers.alive(connection))}.items():
        by_target.add_metric([target], count)
    by_stage = CounterMetricFamily("octavo_stage_seconds", "Time spent in each stage.", labels=["stage"])
    for stage, seconds in connection.execute(
        sa.select(job_stages.c.name, sa.func.sum(job_stages.c.seconds)).group_by("name")
    ):
        by_stage.add_metric([stage], seconds or 0)
    oldest = connection.scalar(sa.select(sa.func.min(jobs.c.created_at)).where(jobs.c.state.in_(UNFINISHED)))
    age = (now() - oldest).total_seconds() if oldest else 0
    published = connection.execute(sa.select(sa.func.count()).select_from(versions)).scalar_one()
    yield from (by_state, by_target, by_stage)
    yield GaugeMetricFamily("octavo_oldest_unfinished_job_seconds", "The age of the oldest unfinished job.", age)
    yield GaugeMetricFamily("octavo_versions", "Published versions.", published)
