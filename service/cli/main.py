"""The commands and their arguments. Each imports its own machinery, so that the rest start quickly."""

import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from service.cli.display import show_failure
from service.errors import OctavoError, unexpected
from service.pipeline.options import Options, parse_options
from service.settings import Settings

app = typer.Typer(
    help="Turns a frozen model and sample data into a measured TensorRT INT8 engine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[Path, typer.Argument(exists=True, help="An ONNX model, a GraphDef, a SavedModel or a Keras file.")]
Dataset = Annotated[
    Path, typer.Argument(exists=True, help="Arrays, a TFRecord file, or a folder or archive of samples.")
]
Validation = Annotated[
    Path | None, typer.Option(exists=True, help="The samples to measure on. Without them, a quarter is held out.")
]
OptionsText = Annotated[str, typer.Option("--options", metavar="JSON|FILE", help="The job's options.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder, or a version to replace.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"octavo {metadata.version('octavo')}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    data: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: $OCTAVO_DATA or ./octavo-data.")] = None,
) -> None:
    """Run the HTTP service and its worker."""
    from service.cli.listen import listen

    listener = listen(host, port)  # first, so that a client started right after us waits and is not refused

    from service.api import server

    server.serve(listener, data or Settings().data)


@app.command()
def convert(
    model: Model, dataset: Dataset, out: Out, validation: Validation = None, options: OptionsText = "{}"
) -> None:
    """Make an engine here, with no server."""
    from service.cli.convert import convert_locally

    convert_locally(model, dataset, validation, _read_options(options), out)


@app.command()
def submit(
    name: Annotated[str, typer.Argument(help="The model's name. Versions are numbered per name.")],
    model: Model,
    dataset: Dataset,
    validation: Validation = None,
    options: OptionsText = "{}",
    wait: Annotated[bool, typer.Option("--wait", help="Follow the job, and exit 1 if it fails.")] = False,
) -> None:
    """Send a job to the server at $OCTAVO_URL, and print its id."""
    from service.cli.client import Client
    from service.cli.submit import follow, send

    client = Client(Settings().url)
    job = send(client, name, model, dataset, validation, _read_options(options))
    print(job.id, flush=True)
    if wait:
        follow(client, job)


@app.command()
def pull(
    name: Annotated[str, typer.Argument(metavar="NAME[@VERSION]", help="Without a version, the latest.")],
    out: Out,
    target: Annotated[str | None, typer.Option(help="Leave out the engines for other targets.")] = None,
) -> None:
    """Download a version from the server at $OCTAVO_URL, checking every file."""
    from service.cli.client import Client
    from service.cli.pull import pull_version

    name, _, ref = name.partition("@")
    pull_version(Client(Settings().url), name, ref or "latest", target, out)


@app.command()
def inspect(
    model: Model,
    options: OptionsText = "{}",
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Show a model's inputs, outputs and segments, and what is in the way of converting it."""
    from service.cli.inspect import show_inspection

    if not show_inspection(model, _read_options(options), as_json):
        raise typer.Exit(1)


@app.command()
def run(
    version: Annotated[Path, typer.Argument(metavar="DIR", exists=True, help="What convert or pull wrote.")],
    dataset: Dataset,
    out: Annotated[Path, typer.Option(metavar="FILE.npz", help="Gets one array per output.")],
) -> None:
    """Run all of a version's segments on a dataset, simulated on CPU."""
    from service.cli.run import run_version

    run_version(version, dataset, out)


def _read_options(text: str) -> Options:
    if not text.strip() or text.lstrip("\ufeff \t\r\n").startswith(("{", "[")):
        return parse_options(text)
    try:
        return parse_options(Path(text).read_bytes())
    except OSError as error:
        message = f"--options is not a JSON object, and cannot be read as a file: {error.strerror}."
        raise OctavoError(
            "invalid_options", message, """Give a path, or JSON such as '{"workspace": "2GiB"}'."""
        ) from error


def main() -> None:
    try:
        app()
    except Exception as error:
        show_failure(unexpected(error))
        sys.exit(1)
