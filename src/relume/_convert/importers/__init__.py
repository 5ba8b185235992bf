"""`relume import`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Annotated

import typer

from relume._checkpoint import checkpoints
from relume._cli import launch
from relume._cli.arguments import Json
from relume._cli.output import answering
from relume._convert.importers import objects, sources
from relume._convert.importers.snapshot import snapshot_of
from relume._engine.history import check_tag
from relume._engine.messages import size_text
from relume._engine.run import Label
from relume._group import Solo
from relume._storage import is_url
from relume.checkpointer import Checkpointer
from relume.errors import CheckpointError, _OptionError


def command(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A torch.save file, a safetensors file or folder, or a DCP folder.")
    ],
    destination: Annotated[str, typer.Argument(metavar="RUN", help="A new folder for the checkpoint.")],
    step: Annotated[
        int | None, typer.Option("--step", min=0, metavar="N", help="The steps done, if the source does not say.")
    ] = None,
    take: Annotated[
        list[str] | None,
        typer.Option("--take", metavar="NAME=PATH", help="Import just these parts, under these names. Repeatable."),
    ] = None,
    kinds: Annotated[
        list[str] | None,
        typer.Option("--kind", metavar="NAME=KIND", help=f"What the script tracks: {', '.join(objects.KINDS)}."),
    ] = None,
    ties: Annotated[
        list[str] | None,
        typer.Option("--tie", metavar="ABSENT=PRESENT", help="A tied weight that the file has under one name only."),
    ] = None,
    keep_names: Annotated[
        bool, typer.Option("--keep-names", help='Leave "module." and "_orig_mod." in a module\'s names.')
    ] = False,
    tag: Annotated[str | None, typer.Option("--tag", metavar="NAME", help="Tag the new checkpoint.")] = None,
    is_json: Json = False,
) -> None:
    """Turn another tool's checkpoint into a run that resume(init_from=RUN) continues.

    No code in the source is ever run.
    """
    with answering(is_json) as output:
        launch.insist_on_one_process("import")
        check_tag(tag)
        if is_url(destination) or "{node}" in destination or os.path.isfile(destination):
            raise _OptionError(f"RUN must be one folder, not {destination}. Any job can start from it with init_from.")
        options = objects.ImportOptions(
            _pairs(take, "--take NAME=PATH"),
            _pairs(kinds, "--kind NAME=KIND"),
            _pairs(ties, "--tie ABSENT=PRESENT"),
            keep_names,
            step,
        )
        if checkpoints(destination):
            raise _OptionError(f"{destination} holds checkpoints already. Import into a new folder.")
        with Solo().together(CheckpointError, f"reading {source}"):
            found = objects.plan_import(sources.read(source), options)
        with (
            Solo().together(CheckpointError, f"importing {source}"),
            output.watch("importing", found.size_bytes) as advance,
        ):
            snapshot = snapshot_of(found, advance)
            with Checkpointer(destination, group="self", background=False, redundancy="none") as checkpointer:
                session, label = (
                    checkpointer._session,
                    Label(found.step, found.metrics, None if tag == "latest" else tag),
                )
                session.save(snapshot, label, session.machine.monotonic(), wait=True)
        rows = [
            {"name": name, "kind": each.kind, "from": each.path, "size_bytes": each.size_bytes}
            for name, each in found.objects.items()
        ]
        output.document({"step": found.step, "objects": rows, "metrics": found.metrics, "notes": found.notes})
        output.table(
            ["name", "kind", "from", "size"],
            (
                [row["name"], row["kind"], row["from"], size_text(found.objects[str(row["name"])].size_bytes)]
                for row in rows
            ),
        )
        for note in found.notes:
            output.line(note)
        output.line(f"Imported as step {found.step}. To go on from it:")
        output.line(f"  ckpt.track({', '.join(f'{name}=...' for name in found.objects)})")
        output.line(f"  ckpt.resume(init_from={destination!r})")


def _pairs(given: Sequence[str] | None, form: str) -> dict[str, str]:
    pairs = {}
    for each in given or ():
        name, sign, value = each.partition("=")
        if not name or not sign or name in pairs:
            raise _OptionError(f"expected {form}, each name once, not {each!r}")
        pairs[name] = value
    return pairs
