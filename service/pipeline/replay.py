"""Runs a whole version on a dataset, simulated on CPU."""

from collections.abc import Callable, Iterator
from pathlib import Path

from calibrators.arrays import Array, Runner
from calibrators.chain import Chain
from calibrators.simulation import Simulator
from service.datasets.dataset import Dataset, Wanted
from service.datasets.formats import open_dataset
from service.errors import OctavoError, brief
from service.files import describe_file
from service.graphs.match import cannot_run
from service.graphs.parts import Part
from service.pipeline.data import unlike_pinned
from service.pipeline.manifest import MANIFEST, Manifest, Segment
from service.pipeline.options import Options
from service.tensors import shape_text

_HINT = "Give a folder that `octavo convert` or `octavo pull` wrote, unchanged."


def read_version(folder: Path) -> Manifest:
    """The manifest, once the graphs that it names are known to be whole."""
    try:
        manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        raise OctavoError(
            "invalid_version", f"{folder} has no readable {MANIFEST}: {brief(error, 200)}", _HINT
        ) from error
    for name in (segment.graph for segment in manifest.segments):
        if (
            Path(name).name != name
            or not (folder / name).is_file()
            or describe_file(folder / name) != manifest.files.get(name)
        ):
            raise OctavoError("invalid_version", f"{name} is missing from {folder}, or was changed.", _HINT)
    return manifest


def open_for(manifest: Manifest, path: Path, scratch: Path) -> Dataset:
    """Read as the version's own data was."""
    preprocess = Options.model_validate({"preprocess": manifest.options.get("preprocess")}).preprocess
    channels_first = manifest.source.format == "onnx"
    wanted = Wanted(manifest.inputs, preprocess, channels_first, manifest.whole_feeds, list(manifest.pinned))
    dataset = open_dataset(path, path.name, wanted, scratch)
    if conflicts := unlike_pinned(dataset, manifest.pinned):
        raise OctavoError("invalid_dataset", " ".join(conflicts), "Leave it out, or make a version for that value.")
    return dataset


def load_segment(folder: Path, segment: Segment) -> Runner:
    """An engine's segment is simulated on CPU."""
    path = folder / segment.graph
    if segment.runtime == "tensorflow":
        return Part("tensorflow", path.read_bytes(), segment.inputs, segment.outputs).load()
    return Simulator(path, round_float16=segment.runtime == "tensorrt")


def replay(
    folder: Path, manifest: Manifest, dataset: Dataset, warn: Callable[[str], None]
) -> Iterator[dict[str, Array]]:
    """The outputs for each batch, in the dataset's order."""
    chain = Chain([load_segment(folder, segment) for segment in manifest.segments], [])
    profiles = {name: bounds for engine in manifest.engines for name, bounds in engine.profile.items()}
    for batch in dataset.batches(range(len(dataset)), manifest.options["max_batch_size"]):
        try:
            values = chain.trace(batch.feed)
        except Exception as error:
            raise cannot_run(dataset.describe(batch.first), error) from error
        for name in [name for name, bounds in profiles.items() if not bounds.holds(values[name].shape)]:
            bounds = profiles.pop(name)
            shape = shape_text(values[name].shape)
            warn(f"The engine would refuse {name} of shape {shape}: it takes {bounds.min} to {bounds.max}.")
        yield {spec.name: batch.real_rows(values[spec.name]) for spec in manifest.outputs}
