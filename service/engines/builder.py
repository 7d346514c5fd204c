"""Builds a plan from an ONNX graph with TensorRT-RTX, which needs no GPU."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from service.engines.targets import TARGETS
from service.errors import OctavoError, brief, listing
from service.tensors import ShapeRange

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    content: bytes
    runtime: str
    runtime_version: str


class UnreadableGraph(OctavoError):
    def __init__(self, faults: Sequence[tuple[str, str, str]]) -> None:
        """Each fault is an operator, a node's name and what is wrong with it."""
        causes = listing((f"{op} {node}: {brief(fault, 200)}" for op, node, fault in faults), 4)
        hint = "Name earlier tensors in the option outputs, or replace those operations in the model."
        super().__init__("unsupported_model", f"TensorRT-RTX cannot read the graph: {causes}", hint)
        self.faults = faults


class UnbuildableGraph(OctavoError):
    def __init__(self, target: str, cause: str) -> None:
        hint = "The log has TensorRT's messages. Check the shapes in the option inputs, or raise workspace."
        super().__init__("build_failed", f"TensorRT-RTX cannot build for {target}: {brief(cause)}", hint)
        self.cause = cause


def parse_graph(graph: bytes) -> tuple[Any, Any, Any]:
    """The builder, the network and the parser, which owns the network's weights."""
    trt, logger = _tensorrt()
    logger.errors.clear()
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(graph):
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        raise UnreadableGraph(
            [(error.node_operator(), error.node_name(), _without_driver(error.desc())) for error in errors]
        )
    return builder, network, parser


def build_plan(graph: bytes, target: str, profile: Mapping[str, ShapeRange], workspace: int) -> Plan:
    trt, logger = _tensorrt()
    builder, network, _parser = parse_graph(graph)
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # lets an inspector show each layer's type
    if profile:
        shapes = builder.create_optimization_profile()
        for name, bounds in profile.items():
            shapes.set_shape(name, bounds.min, bounds.opt, bounds.max)
        config.add_optimization_profile(shapes)
    config.num_compute_capabilities = len(TARGETS[target])
    accepted = [
        config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{sm}"), index)
        for index, sm in enumerate(TARGETS[target])
    ]
    plan = builder.build_serialized_network(network, config) if all(accepted) else None
    if plan is None:
        cause = next(filter(None, map(_without_driver, logger.errors)), "it gave no reason")
        raise UnbuildableGraph(target, cause)
    return Plan(bytes(plan), "tensorrt-rtx", trt.__version__)


def _without_driver(message: str) -> str:
    """With no GPU, RTX adds a complaint about the driver to errors that have nothing to do with it."""
    return " ".join(line for line in message.splitlines() if "cudaError" not in line)


@cache
def _tensorrt() -> tuple[Any, Any]:
    """The module and its logger. TensorRT keeps the first logger that it is given for good."""
    try:
        import tensorrt_rtx as trt
    except ImportError as error:
        hint = "Run Octavo on x86-64 Linux, where `pip install tensorrt-rtx` provides it."
        raise OctavoError("build_failed", f"TensorRT-RTX is not available: {error}.", hint) from error

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message)
            if int(severity) <= int(trt.ILogger.WARNING):
                log.warning("TensorRT: %s", message)

    return trt, Logger()
