"""`relume diff`, `relume export` and `relume import`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

from typer import Argument, Option

from relume._cli import launch, places
from relume._cli.arguments import Archive, Json, Locations, Only, Skip, Step, Tag
from relume._cli.output import NEEDS_ATTENTION, Output, answering
from relume._convert.diff import compare, compare_histories, pair_up
from relume._convert.export import CONFIG, Exporter
from relume._convert.importers import import_run
from relume._convert.importers.objects import size_of
from relume._convert.importers.source import KINDS
from relume._convert.leaves import leaves_of, select
from relume._engine.catalog.history import Choice
from relume._engine.events import size_text
from relume._engine.journal import pages
from relume._format.notes import Notes
from relume._format.record import Record
from relume._storage import open_storages
from relume._text import count, some
from relume.errors import _OptionError

_SEPARATOR = "vs"
_MAX_ROWS = 50


def diff(
    locations: Annotated[
        list[str],
        Argument(
            metavar="A [B]", help="Two runs, or one to compare two of its steps. For several folders: A... vs B..."
        ),
    ],
    step_a: Annotated[int | None, Option(min=0, metavar="N", help="Take A's checkpoint at this step.")] = None,
    step_b: Annotated[int | None, Option(min=0, metavar="N", help="Take B's checkpoint at this step.")] = None,
    tag_a: Annotated[str | None, Option(metavar="NAME", help="Take A's checkpoint with this tag.")] = None,
    tag_b: Annotated[str | None, Option(metavar="NAME", help="Take B's checkpoint with this tag.")] = None,
    only: Only = None,
    skip: Skip = None,
    generators: Annotated[bool, Option("--generators", help="Compare the global generators too.")] = False,
    is_json: Json = False,
) -> None:
    """Say which values differ between two checkpoints, and by how much, whatever their sharding.

    For two runs, it also gives the step at which their metrics part.
    Exits 0 if all values are bit-identical, and 1 if any differs.
    """
    with answering(is_json) as output:
        launch.insist_on_one_process("diff")
        choices = Choice.of(step_a, tag_a), Choice.of(step_b, tag_b)
        sides = _sides(locations, choices[0] != choices[1])
        with places.reader(output, sides[0], None, choices[0]) as first:
            ours = leaves_of(first, with_generators=generators)
            with places.reader(output, sides[1], None, choices[1]) as second:
                theirs = leaves_of(second, with_generators=generators)
                pairs = pair_up(select(ours, only, skip, theirs), select(theirs, only, skip, ours))
                rows = compare(first, second, pairs, output.watch)
        steps = first.record.step, second.record.step
        output.exit_code = NEEDS_ATTENTION if rows else 0
        history = _histories(sides, is_one_run=first.record.run == second.record.run)
        facts = {"steps": steps, "compared": len(pairs), "differences": rows}
        output.document(facts | ({"history": history} if history else {}))
        output.table(["path", "A", "B", "elements that differ", "largest difference"], map(_cells, rows[:_MAX_ROWS]))
        if len(rows) > _MAX_ROWS:
            output.line(f"and {len(rows) - _MAX_ROWS} more; --json lists them all")
        total = len(pairs)
        verdict = f"{len(rows)} of {count(total, 'value')} differ" if rows else f"all {total} values are equal"
        output.line(f"Step {steps[0]} of A and step {steps[1]} of B: {verdict}.")
        if history:
            _print_parting(output, history)


def _histories(sides: Sequence[list[str]], *, is_one_run: bool) -> dict[str, Any] | None:
    """Their comparison, if it has anything to say. A copy of a run may have gone its own way."""
    if sides[0] == sides[1]:
        return None
    found = compare_histories(*(pages.history(each for name in side for each in open_storages(name)) for side in sides))
    return found if found["differences"] or (found["compared_steps"] and not is_one_run) else None


def _print_parting(output: Output, history: dict[str, Any]) -> None:
    step, rows = history["first_step"], history["differences"]
    if not rows:
        output.line(f"The histories agree in the {count(history['compared_steps'], 'step')} that both have.")
        return
    output.line()
    output.line(
        f"The histories part at step {step}, in {some([row['metric'] for row in rows if row['step'] == step])}."
    )
    output.table(["metric", "first step that differs", "A", "B"], (list(row.values()) for row in rows))


def _sides(locations: list[str], are_two_steps: bool) -> tuple[list[str], list[str]]:
    if _SEPARATOR in locations[1:-1]:
        cut = locations.index(_SEPARATOR, 1)
        return locations[:cut], locations[cut + 1 :]
    if len(locations) == 2 or (len(locations) == 1 and are_two_steps):
        return locations[:1], locations[-1:]
    raise _OptionError(
        f"give two runs, as in `diff A B` or `diff A1 A2 {_SEPARATOR} B1 B2`, or one run with --step-a or --step-b"
    )


def _cells(row: dict[str, Any]) -> list[object]:
    gap = None if row["largest_difference"] is None else f"{row['largest_difference']:.3g}"
    elements = None if row["elements"] is None else f"{row['differing']} of {row['elements']}"
    return [row["path"], row["a"] or "(absent)", row["b"] or "(absent)", elements, gap]


def export(
    locations: Locations,
    destination: Annotated[
        str,
        Option("-o", metavar="PATH", help="A .safetensors, .h5 or .npz file, or a Hugging Face folder."),
    ],
    only: Only = None,
    skip: Skip = None,
    dtype: Annotated[
        str | None, Option("--dtype", metavar="DTYPE", help="Convert floats: bfloat16, float16, float32, float64.")
    ] = None,
    shard_size: Annotated[str, Option(metavar="SIZE", help="Cut a folder's weights into files of this size.")] = "5GB",
    config: Annotated[str | None, Option(metavar="FILE", help="A config.json to copy into the folder.")] = None,
    rank: Annotated[
        int | None, Option(min=0, metavar="N", help="Take this rank's value where the ranks differ.")
    ] = None,
    average: Annotated[
        int, Option(min=1, metavar="N", help="Write the mean of the weights in the last N checkpoints.")
    ] = 1,
    force: Annotated[bool, Option("--force", help="Replace an earlier export.")] = False,
    step: Step = None,
    tag: Tag = None,
    archive: Archive = None,
    is_json: Json = False,
) -> None:
    """Write a checkpoint's arrays as safetensors, HDF5 or .npz, with shards joined, in bounded memory.

    With one --only, tensors are named as in that object's state_dict. For a PEFT model, a folder gets its adapter.
    """
    with answering(is_json) as output:
        launch.insist_on_one_process("export")
        exporter = Exporter(destination, dtype, shard_size, config, force)
        choice = Choice.of(step, tag)
        choices: Sequence[Choice | Record] = (
            _line(output, locations, archive, choice, average) if average > 1 else [choice]
        )
        checkpoints = [places.reader(output, locations, archive, each) for each in choices]
        facts = exporter.run(checkpoints, only, skip, rank, output.watch)
        output.document(facts)
        output.line(
            f"Wrote step {facts['step']} to {destination}: {count(facts['tensors'], 'tensor')}, "
            f"{size_text(facts['size_bytes'])} in {count(len(facts['files']), 'file')}."
        )
        if facts["averaged_steps"]:
            output.line(f"The weights are the mean of steps {some([*map(str, facts['averaged_steps'])], 20)}.")
        for name, folder in facts["adapters"].items():
            call = f"PeftModel.from_pretrained(base, {destination!r}{f', subfolder={folder!r}' if folder else ''})"
            output.line(f"Load the adapter {name!r} with {call}.")
        for warning in facts["warnings"]:
            output.warn(warning)
        if facts["left_out"]:
            output.line(f"Left out, since they are not arrays: {some(facts['left_out'], 4)}.")
        if facts["overflowed"]:
            output.warn(
                f"values too large for {dtype} became infinite in {some(facts['overflowed'])}. To keep them, "
                "choose a wider --dtype."
            )
        if exporter.lacks_config:
            output.line(f"from_pretrained also needs a {CONFIG} there: model.config.save_pretrained({destination!r}).")


def _line(output: Output, locations: Sequence[str], archive: str | None, choice: Choice, wanted: int) -> list[Record]:
    """The chosen checkpoint, after so many of those that led to it. None of these is marked bad."""
    with places.opened(output, locations, archive) as place:
        run_reader = place.look()
        last = places.choose(run_reader, choice, output)
    history = run_reader.history
    notes = Notes(abandoned=("", last.abandoned)) if history.notes.is_abandoned(last.id) else history.notes
    earlier = {
        each.step: each
        for each in history.records.values()
        if each.id < last.id and each.step < last.step
        if not (each.is_aside or history.is_bad(each.id) or notes.is_abandoned(each.id))
    }
    line = [*(earlier[step] for step in sorted(earlier)), last]
    if len(line) < wanted:
        raise _OptionError(
            f"--average {wanted}: up to step {last.step} the run has only {count(len(line), 'checkpoint')} "
            f"({some([str(each.step) for each in line], 20)}). Lower it, or have the job keep more with keep=."
        )
    return line[-wanted:]


def import_(
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help="A torch.save, .ckpt, safetensors, .npz or Flax msgpack file, or a folder of Hugging Face's, DCP's, "
            "Accelerate's, DeepSpeed's or Orbax's.",
        ),
    ],
    destination: Annotated[str, Argument(metavar="RUN", help="A new folder for the checkpoint.")],
    step: Annotated[
        int | None, Option(min=0, metavar="N", help="Set the number of steps done, in place of what the source says.")
    ] = None,
    take: Annotated[
        list[str] | None, Option(metavar="NAME=PATH", help="Import just these parts, under these names. Repeatable.")
    ] = None,
    kind: Annotated[
        list[str] | None,
        Option(metavar="NAME=KIND", help=f"Say what kind of tracked object NAME is: {', '.join(KINDS)}."),
    ] = None,
    tie: Annotated[
        list[str] | None, Option(metavar="ABSENT=PRESENT", help="A tied weight that the file has under one name only.")
    ] = None,
    keep_names: Annotated[bool, Option("--keep-names", help="Leave a module's names as they were saved.")] = False,
    is_json: Json = False,
) -> None:
    """Turn another tool's checkpoint into a run that resume(init_from=RUN) continues.

    No code in the source is ever run.
    """
    with answering(is_json) as output:
        launch.insist_on_one_process("import")
        taken, kinds = _pairs(take, "--take NAME=PATH"), _pairs(kind, "--kind NAME=KIND")
        options = {"take": taken, "kinds": kinds, "ties": _pairs(tie, "--tie ABSENT=PRESENT"), "keep_names": keep_names}
        made = import_run(source, destination, step, output.watch, **options)
        rows = [(name, each.kind, each.path, size_of(each.value)) for name, each in made.objects.items()]
        objects = [dict(zip(("name", "kind", "from", "size_bytes"), row, strict=True)) for row in rows]
        output.document({"step": made.step, "objects": objects, "metrics": made.metrics, "notes": made.notes})
        output.table(["name", "kind", "from", "size"], ([*row[:3], size_text(row[3])] for row in rows))
        for note in made.notes:
            output.line(note)
        output.line(f"Imported as step {made.step}. To go on from it:")
        tracked = ", ".join(f"{name}=..." for name in made.objects)
        usage = [each.format(run=repr(destination)) for each in made.usage or ()]
        for line in usage or (f"ckpt.track({tracked})", f"ckpt.resume(init_from={destination!r})"):
            output.line(f"  {line}")


def _pairs(given: Sequence[str] | None, form: str) -> dict[str, str]:
    pairs = {}
    for each in given or ():
        name, sign, value = each.partition("=")
        if not name or not sign or name in pairs:
            raise _OptionError(f"expected {form}, each name once, not {each!r}")
        pairs[name] = value
    return pairs
