"""Passes on a build's progress."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Gets the share of the build that is done.
Watcher = Callable[[float], None]


@contextmanager
def monitored(trt: Any, config: Any, watch: Watcher) -> Iterator[None]:
    """If `watch` raises, the build is cancelled, and the exception comes out of the `with`."""
    if not hasattr(trt, "IProgressMonitor"):
        yield
        return
    phases: dict[str, list[int]] = {}  # done and total, from the outermost inwards
    raised: list[BaseException] = []
    lock = threading.Lock()

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            with lock:
                phases[name] = [0, max(steps, 1)]

        def phase_finish(self, name: str) -> None:
            with lock:
                phases.pop(name, None)

        def step_complete(self, name: str, step: int) -> bool:
            with lock:
                phases.get(name, [0])[0] = step + 1
                share = 0.0
                for done, total in reversed(phases.values()):
                    share = min((done + share) / total, 1)
                try:
                    watch(share)
                except BaseException as error:  # TensorRT would swallow it
                    raised.append(error)
            return not raised

    config.progress_monitor = monitor = Monitor()
    yield
    del monitor  # only now, since the config holds a bare pointer to it
    if raised:
        raise raised[0]
