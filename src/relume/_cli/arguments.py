"""The arguments that several verbs take."""

from typing import Annotated

import typer

Locations = Annotated[
    list[str],
    typer.Argument(metavar="RUN", help="A folder, the nodes' folders, a pattern with {node}, or a URL."),
]
Archive = Annotated[str | None, typer.Option("--archive", metavar="FOLDER|URL", help="Use the run's archive as well.")]
Step = Annotated[int | None, typer.Option("--step", min=0, metavar="N", help="Take the checkpoint at this step.")]
Tag = Annotated[str | None, typer.Option("--tag", metavar="NAME", help="Take the checkpoint with this tag.")]
Only = Annotated[
    list[str] | None,
    typer.Option(
        "--only",
        metavar="PATH",
        help="Take only this tracked object, or a path such as state/ema; * matches anything. Repeatable.",
    ),
]
Skip = Annotated[
    list[str] | None,
    typer.Option("--skip", metavar="PATH", help="Leave this path out; * matches anything. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
