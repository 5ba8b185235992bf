"""`relume tag` and `relume mark-bad`. They take no lock: a live job takes in their notes when it saves or closes."""

from __future__ import annotations

from typing import Annotated

import typer

from relume._cli.arguments import Archive, Json, Locations, Step, Tag
from relume._cli.output import answering
from relume._cli.places import choose, opened
from relume._engine.catalog.history import Choice, check_tag
from relume._engine.repair.offline import annotate
from relume._format.notes import BAD, SOUND
from relume.errors import _OptionError


def tag(
    locations: Locations,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The tag. If it is in use, it moves.")],
    step: Step = None,
    tagged: Tag = None,
    is_deletion: Annotated[bool, typer.Option("--delete", help="Remove the tag instead.")] = False,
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
    is_undoing: Annotated[bool, typer.Option("--undo", help="Take the mark off again.")] = False,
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
