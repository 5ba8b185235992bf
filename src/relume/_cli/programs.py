"""`relume drill` and `relume comb-install`, which work on a program and not on a run."""

from __future__ import annotations

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from relume._cli.arguments import Json
from relume._cli.output import answering
from relume._drill.runner import Drill
from relume._shim import build
from relume._text import without_secrets


def drill(
    words: Annotated[list[str], Argument(metavar="-- COMMAND...", help="What starts the job, after `--`.")],
    steps: Annotated[
        int, Option(min=3, help="How many steps to run. If the script only saves, each save is a step.")
    ] = 8,
    erase_node: Annotated[bool, Option("--erase-node", help="Erase a node's folder after each kill.")] = False,
    ignore: Annotated[
        list[str] | None, Option(metavar="NAME", help="A path or variable that may differ; * matches anything.")
    ] = None,
    timeout: Annotated[str, Option(metavar="DURATION", help="The longest wait for the next step.")] = "10min",
    scratch: Annotated[
        Path | None, Option(metavar="FOLDER", help="Where to make the scratch folder; by default in $TMPDIR.")
    ] = None,
    keep: Annotated[bool, Option("--keep", help="Keep the scratch folder and the script's output.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Prove that a script resumes exactly: relume drill -- torchrun --nproc-per-node 3 train.py

    Runs it twice for a few steps, then with kills and restarts, and compares every step's state. Its
    checkpoints go to a scratch folder. Exit 0: exact. 1: not exact. 2: it could not be drilled.
    """
    runner = Drill(steps, erase_node, ignore or [], lambda line: typer.echo(without_secrets(line), err=True))
    try:
        report = runner.run(words, timeout, scratch, keep)
    except KeyboardInterrupt:
        typer.echo("The drill was interrupted, and the script's processes have been ended.", err=True)
        raise typer.Exit(130) from None
    typer.echo(json.dumps(_hidden(asdict(report)), indent=2) if as_json else without_secrets(report.text()))
    raise typer.Exit(report.exit_code)


def _hidden(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _hidden(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(_hidden, value)]
    return without_secrets(value) if isinstance(value, str) else value


def comb_install(
    prefix: Annotated[str, Option(metavar="DIR", help="The folder that gets lib/ and include/.")],
    mpicc: Annotated[str, Option(metavar="COMMAND", envvar="MPICC", help="The C compiler of your MPI.")] = "mpicc",
    mpifort: Annotated[
        str | None,
        Option(
            metavar="COMMAND", help="The Fortran compiler of your MPI, or none. By default, it is the one beside mpicc."
        ),
    ] = None,
    is_json: Json = False,
) -> None:
    """Build and install libcombined.so, which gives C, C++ and Fortran programs partner-xor's five calls."""
    with answering(is_json) as output:
        installed = build.install(prefix, mpicc, mpifort)
        output.document(installed._asdict())
        for warning in installed.warnings:
            output.warn(" ".join(warning.split()))
        output.line(f"Installed in {installed.prefix}: {', '.join(installed.files)}.")
        output.line(f"The library runs {installed.python}, which every node must see. To use it:")
        output.line(f"  export PKG_CONFIG_PATH={shlex.quote(f'{installed.prefix}/lib/pkgconfig')}")
        for compiler, source in ((installed.mpicc, "program.c"), (installed.mpifort, "program.f90")):
            if compiler:
                output.line(f"  {compiler} {source} $(pkg-config --cflags --libs combined)")
