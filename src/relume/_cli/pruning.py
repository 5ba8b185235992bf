"""`relume prune`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Annotated

import typer

from relume._cli.arguments import Json, Locations
from relume._cli.output import answering
from relume._cli.places import choose, describe_leftovers, opened
from relume._engine.catalog.history import Choice
from relume._engine.events import size_text
from relume._engine.repair import prune as pruning
from relume._engine.restore.run_reader import RunReader
from relume._text import count


def prune(
    locations: Locations,
    keep: Annotated[
        int | None,
        typer.Option(
            "--keep",
            min=1,
            metavar="N",
            help="Keep the newest N checkpoints, the tagged ones, the best and the milestones.",
        ),
    ] = None,
    steps: Annotated[
        list[int] | None, typer.Option("--step", min=0, metavar="N", help="Remove this step. Repeatable.")
    ] = None,
    bad: Annotated[bool, typer.Option("--bad", help="Remove the checkpoints that are marked bad.")] = False,
    damaged: Annotated[
        bool, typer.Option("--damaged", help="Remove the checkpoints that can't be made whole.")
    ] = False,
    is_dry: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and change nothing.")] = False,
    is_json: Json = False,
) -> None:
    """Remove leftovers of unfinished saves, and the checkpoints that the options name.

    The job must be gone. Nothing is removed unless a checkpoint that stays is sound.
    """
    with answering(is_json) as output, opened(output, locations, None) as place, ExitStack() as stack:
        run_reader = place.look()
        if not is_dry:
            run_reader = RunReader(stack.enter_context(place.writing(is_locked=True)))
        topology, history = run_reader.topology, run_reader.history
        named = [choose(run_reader, Choice(step), output) for step in steps or ()]
        reasons, files, spared, lost = pruning.prune(
            run_reader, place.token, keep=keep, named=named, bad=bad, damaged=damaged, is_dry=is_dry, watch=output.watch
        )
        rows = [
            {"id": each, "step": history.records[each].step if each in history.records else None, "reason": why}
            for each, why in sorted(reasons.items())
        ]
        size_bytes = sum(file.size_bytes for file in files)
        listed = describe_leftovers(topology, files)
        output.document({"dry_run": is_dry, "checkpoints": rows, "files": listed, "size_bytes": size_bytes})
        output.table(["step", "checkpoint", "why"], ([row["step"], row["id"], row["reason"]] for row in rows))
        output.line(
            f"{'Would remove' if is_dry else 'Removed'} {count(len(rows), 'checkpoint')}: "
            f"{count(len(files), 'file')} with the leftovers, {size_text(size_bytes)}."
        )
        if spared:
            output.line(
                f"Left {count(len(spared), 'file')} ({size_text(sum(file.size_bytes for file in spared))}) that a job "
                "may still be writing: the lock does not prove that the last one has ended. Its next start removes "
                "them, and so does prune on the node where it ran."
            )
        if lost:
            output.line(f"Kept {count(len(lost), 'damaged checkpoint')}; --damaged removes those.")
