"""Durable jobs: their records, their queue and the worker."""
