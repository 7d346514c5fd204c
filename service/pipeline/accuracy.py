"""Measures every output of the quantized graph against the float graph, and judges it by its budget."""

from collections.abc import Callable, Iterable, Sequence

from calibrators.fidelity import Fidelity, OutputMeter
from service.datasets.dataset import Batch
from service.graphs.match import Runner
from service.pipeline.golden import Golden
from service.pipeline.options import AccuracyOptions, OutputBudget
from service.pipeline.report import OutputAccuracy
from service.tensors import find_name


def measure(
    reference: Runner,
    quantized: Runner,
    batches: Iterable[Batch],
    outputs: Sequence[str],
    options: AccuracyOptions,
    golden: Golden,
    advance: Callable[[int], None],
) -> list[OutputAccuracy]:
    budgets = {name: options.outputs.get(find_name(name, options.outputs) or "", OutputBudget()) for name in outputs}
    meters = {name: OutputMeter(budget.kind) for name, budget in budgets.items()}
    for batch in batches:
        expected, actual = reference(batch.feed), quantized(batch.feed)
        golden.offer(batch.samples, batch.feed, expected, actual)
        for name, meter in meters.items():
            pair = batch.real_rows(expected[name]), batch.real_rows(actual[name])
            meter.add(*pair, samples=batch.samples, labels=batch.labels)
        advance(batch.samples)
    return [_judge(name, meter.result(), budgets[name], options) for name, meter in meters.items()]


def _judge(name: str, found: Fidelity, own: OutputBudget, general: AccuracyOptions) -> OutputAccuracy:
    max_drop = min_sqnr_db = None
    if found.drop is None:
        min_sqnr_db = general.min_sqnr_db if own.min_sqnr_db is None else own.min_sqnr_db
        kept = found.sqnr_db >= min_sqnr_db
        summary = f"{found.sqnr_db:.1f} dB from float, and the budget is at least {min_sqnr_db:g} dB"
    else:
        max_drop = general.max_drop if own.max_drop is None else own.max_drop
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
