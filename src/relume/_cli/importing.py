"""`relume import`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option

from relume._cli import launch
from relume._cli.arguments import Json
from relume._cli.output import answering
from relume._convert.importers import import_run
from relume._convert.importers.objects import ImportOptions, size_of
from relume._convert.importers.source import KINDS
from relume._engine.events import size_text
from relume.errors import _OptionError


def import_(
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE", help="A torch.save, .ckpt, safetensors or .npz file, or a Hugging Face or DCP folder."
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
        pairs = _pairs(take, "--take NAME=PATH"), _pairs(kind, "--kind NAME=KIND"), _pairs(tie, "--tie ABSENT=PRESENT")
        plan = import_run(source, destination, ImportOptions(*pairs, keep_names, step), output.watch)
        rows = [(name, each.kind, each.path, size_of(each.value)) for name, each in plan.objects.items()]
        objects = [dict(zip(("name", "kind", "from", "size_bytes"), row, strict=True)) for row in rows]
        output.document({"step": plan.step, "objects": objects, "metrics": plan.metrics, "notes": plan.notes})
        output.table(["name", "kind", "from", "size"], ([*row[:3], size_text(row[3])] for row in rows))
        for note in plan.notes:
            output.line(note)
        output.line(f"Imported as step {plan.step}. To go on from it:")
        tracked = ", ".join(f"{name}=..." for name in plan.objects)
        usage = [each.format(run=repr(destination)) for each in plan.usage or ()]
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
