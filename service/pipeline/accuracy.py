"""Measures every output of a version against the float model's, and judges it by its budget."""

from collections.abc import Mapping, Sequence

from calibrators.arrays import Feed
from calibrators.detections import BoxMeter, Detections
from calibrators.fidelity import Fidelity, OutputMeter
from service.datasets.dataset import Batch
from service.pipeline.options import AccuracyOptions, OutputBudget
from service.pipeline.report import OutputAccuracy

# Under this many, one box more or less would decide the verdict.
_FEWEST_CONFIDENT_BOXES = 20


class Gate:
    def __init__(
        self, budgets: Mapping[str, OutputBudget], options: AccuracyOptions, detections: Detections | None
    ) -> None:
        self._budgets, self._options = budgets, options
        self._boxes = BoxMeter(detections) if detections else None
        self._box_outputs = [name for name in budgets if detections and name in detections.outputs]
        self._meters = {
            name: OutputMeter(budget.kind)
            for name, budget in budgets.items()
            if name not in self._box_outputs and budget.kind != "detections"
        }
        self._engine_meters: dict[str, OutputMeter] = {}

    def add(self, batch: Batch, expected: Feed, actual: Feed) -> None:
        for name, meter in self._meters.items():
            pair = batch.real_rows(expected[name]), batch.real_rows(actual[name])
            meter.add(*pair, samples=batch.samples, labels=batch.labels)
        if self._boxes is not None:
            self._boxes.add(*({n: batch.real_rows(side[n]) for n in self._box_outputs} for side in (expected, actual)))

    def add_engine_outputs(self, batch: Batch, expected: Feed, actual: Feed) -> None:
        """These are judged in place of detections that are too few."""
        for name, values in actual.items():
            if values.dtype.kind == "f":
                meter = self._engine_meters.setdefault(name, OutputMeter("tensor"))
                meter.add(batch.real_rows(expected[name]), batch.real_rows(values), samples=batch.samples)

    def verdicts(self) -> list[OutputAccuracy]:
        found = {name: self._judge(name, meter.result()) for name, meter in self._meters.items()}
        inner: list[OutputAccuracy] = []
        if self._boxes is not None:
            if self._boxes.confident_boxes < _FEWEST_CONFIDENT_BOXES:
                inner = [self._judge(name, meter.result()) for name, meter in self._engine_meters.items()]
            found |= {name: self._judge_boxes(name, self._boxes, inner) for name in self._box_outputs}
        return [found[name] for name in self._budgets] + [output for output in inner if output.name not in found]

    def _max_drop(self, names: Sequence[str]) -> float:
        own = [drop for name in names if (drop := self._budgets.get(name, OutputBudget()).max_drop) is not None]
        return min(own, default=self._options.max_drop)

    def _judge_boxes(self, name: str, meter: BoxMeter, inner: Sequence[OutputAccuracy]) -> OutputAccuracy:
        if inner:
            summary = f"{meter.confident_boxes} confident boxes are too few, so the engines' outputs are judged"
            return OutputAccuracy(name=name, kind="detections", passed=all(o.passed for o in inner), summary=summary)
        most = self._max_drop(self._box_outputs)
        summary = f"a drop of {meter.drop:.4f} over {meter.confident_boxes} boxes, and the budget is at most {most:g}"
        return OutputAccuracy(
            name=name, kind="detections", passed=meter.drop <= most, summary=summary, drop=meter.drop, max_drop=most
        )

    def _judge(self, name: str, found: Fidelity) -> OutputAccuracy:
        max_drop = min_sqnr_db = None
        if found.drop is None:
            own = self._budgets.get(name, OutputBudget()).min_sqnr_db
            min_sqnr_db = self._options.min_sqnr_db if own is None else own
            kept = found.sqnr_db >= min_sqnr_db
            summary = f"{found.sqnr_db:.1f} dB from float, and the budget is at least {min_sqnr_db:g} dB"
        else:
            max_drop = self._max_drop([name])
            kept = found.drop <= max_drop
            summary = f"a drop of {found.drop:.4f}, and the budget is at most {max_drop:g}"
        return OutputAccuracy(
            name=name,
            kind=found.kind,
            passed=kept and found.fault is None,
            summary=f"it {found.fault}" if found.fault else summary,
            sqnr_db=found.sqnr_db,
            largest_error=found.largest_error,
            min_sqnr_db=min_sqnr_db,
            drop=found.drop,
            max_drop=max_drop,
            agreement=found.agreement,
            kl=found.kl,
            top1_float=found.top1_float,
            top1=found.top1,
        )
