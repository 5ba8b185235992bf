"""`relume drill`: kill and restart a user's own script, and compare it with a run that was left alone.

In the drill's process, `runner` orders the launches, `launch` and `supervisor` run one, `compare` and
`causes` judge it, and `report` words the result. In the script's processes, `startup` loads `probe`,
which writes what `checksums` and `variables` find to a `trace`. Those four import each other relatively,
because they are loaded without the command line around them.
"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer


def command(
    words: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What starts the job, after `--`.")],
    steps: Annotated[int, typer.Option(min=3, help="How many steps to run; saves, if the script only saves.")] = 8,
    erase_node: Annotated[bool, typer.Option("--erase-node", help="Erase a node's folder after each kill.")] = False,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A path or variable that may differ; * matches anything.")
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="The longest wait for the next step.")] = "10min",
    scratch: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where to make the scratch folder; by default in $TMPDIR.")
    ] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Keep the scratch folder and the script's output.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Prove that a script resumes exactly: relume drill -- torchrun --nproc-per-node 3 train.py

    Runs it twice for a few steps, then with kills and restarts, and compares every step's state. Its
    checkpoints go to a scratch folder. Exit 0: exact. 1: not exact. 2: it could not be drilled.
    """
    from relume._drill.runner import DrillOptions, run_drill

    request = DrillOptions(words, steps, erase_node, ignore or [], timeout, scratch, keep)
    try:
        report = run_drill(request, lambda line: typer.echo(line, err=True))
    except KeyboardInterrupt:
        typer.echo("interrupted; the script's processes have been ended", err=True)
        raise typer.Exit(130) from None
    typer.echo(report.json() if as_json else report.text())
    raise typer.Exit(report.exit_code)
