"""`relume prune`, `relume tag` and `relume mark-bad`, which decide what is kept and what is resumed.

The last two take no lock: a live job takes in their notes when it saves or closes.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Annotated

from typer import Argument, Option

from relume._cli.arguments import Archive, Json, Locations, Step, Tag
from relume._cli.output import answering
from relume._cli.places import choose, describe_leftovers, opened
from relume._engine.catalog.history import Choice, check_tag
from relume._engine.events import size_text
from relume._engine.repair import prune as pruning
from relume._engine.repair.offline import annotate
from relume._engine.restore.run_reader import RunReader
from relume._format.notes import BAD, SOUND
from relume._text import count
from relume.errors import _OptionError


def prune(
    locations: Locations,
    keep: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Keep the newest N checkpoints, the tagged ones, the best and the milestones."),
    ] = None,
    steps: Annotated[
        list[int] | None, Option("--step", min=0, metavar="N", help="Remove this step. Repeatable.")
    ] = None,
    bad: Annotated[bool, Option("--bad", help="Remove the checkpoints that are marked bad.")] = False,
    damaged: Annotated[bool, Option("--damaged", help="Remove the checkpoints that can't be made whole.")] = False,
    is_dry: Annotated[bool, Option("--dry-run", help="Say what would go, and change nothing.")] = False,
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


def tag(
    locations: Locations,
    name: Annotated[str, Argument(metavar="NAME", help="The tag. If it is in use, it moves.")],
    step: Step = None,
    tagged: Tag = None,
    is_deletion: Annotated[bool, Option("--delete", help="Remove the tag instead.")] = False,
    archive: Archive = None,
    is_json: Json = False,
) -> None:
    """Name a checkpoint, by default the newest, and keep it from rotation."""
    with answering(is_json) as output, opened(output, locations, archive) as place:
        run_reader = place.look()
        history = run_reader.history
        check_tag(name)
        if name == "latest" or (name == "best" and history.best() is not None):
            raise _OptionError(f"the tag {name!r} follows its own rule, and can't be set. Choose another name.")
        if is_deletion and (step is not None or tagged is not None):
            raise _OptionError("--delete takes no --step or --tag. Give only the name of the tag to remove.")
        if is_deletion and not history.notes.tags.get(name, ((), ""))[1]:
            raise _OptionError(f"there is no tag {name!r}. {history.summary()}")
        record = None if is_deletion else choose(run_reader, Choice.of(step, tagged), output)
        with place.writing(is_locked=False) as topology:
            annotate(run_reader, topology, place.token, tags={name: record.id if record else ""})
        output.document({"tag": name, "id": record and record.id, "step": record and record.step})
        output.line(f"Tagged step {record.step} as {name}." if record else f"Removed the tag {name}.")


def mark_bad(
    locations: Locations,
    step: Step = None,
    tagged: Tag = None,
    is_undoing: Annotated[bool, Option("--undo", help="Take the mark off again.")] = False,
    archive: Archive = None,
    is_json: Json = False,
) -> None:
    """Have resume() pass over a checkpoint, by default the newest. Its files stay for inspection."""
    with answering(is_json) as output, opened(output, locations, archive) as place:
        run_reader, choice = place.look(), Choice.of(step, tagged)
        history = run_reader.history
        if is_undoing and choice.tag is None:
            marked = [each for each in history.records.values() if history.is_bad(each.id)]
            record = next((each for each in reversed(marked) if step in (None, each.step)), None)
            if record is None:
                raise _OptionError(f"no such checkpoint is marked bad in {place.folders}. {history.summary()}")
        else:
            record = choose(run_reader, choice, output)
        with place.writing(is_locked=False) as topology:
            annotate(run_reader, topology, place.token, marks={record.id: SOUND if is_undoing else BAD})
        newest = next(iter(place.look().history.newest_first()), None)
        output.document({"id": record.id, "step": record.step, "bad": not is_undoing, "newest": newest and newest.step})
        output.line(
            f"Step {record.step} is {'no longer ' if is_undoing else ''}marked bad. "
            + (f"resume() will try step {newest.step} first." if newest else "None is left, so resume() will raise.")
        )
