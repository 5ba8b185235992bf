"""Files that the job appends to. The handler only checks them, and the engine cuts them once all else is restored."""

from __future__ import annotations

from typing import Any

from relume._format.document import typed
from relume._state import registry
from relume._state.appended import output_of
from relume._state.capture import Capture
from relume._state.decode import Decoder
from relume._state.nodes import Node, UnsupportedError
from relume._state.restore_plan import RestorePlan, misfit


def _mark(node: Node) -> dict[str, Any]:
    return {key: typed(node[key], kind, key) for key, kind in (("name", str), ("length", int), ("checksum", str))}


class OutputHandler(registry.TypeHandler):
    """An `Appended`, or a file that was opened to append."""

    names = ("appended",)
    is_given = True

    def matches(self, value: Any) -> bool:
        return output_of(value) is not None

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        try:
            return {"type": "appended", **(output.mark() if (output := output_of(value)) else {})}
        except OSError as error:
            raise UnsupportedError(f"is a file that can't be flushed and read: {error}") from error

    def decode(self, decoder: Decoder, node: Node, path: str) -> Any:
        return _mark(node)

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        mark, output = _mark(node), output_of(live)
        if output is None:
            raise misfit(live, "a file that is appended to")
        if plan.is_rehearsal or not (plan.changes and plan.changes.is_own):
            return live  # it is another run's that was saved, or this job only reads
        is_same = output.name == mark["name"]
        if (doubt := output.doubt(mark)) is None and (is_same or mark["length"]):
            plan.outputs.append((output, mark["length"]))
        elif is_same:
            plan.refuse(
                path,
                f': {output.name} {doubt}. Opening it with "w" is the usual cause, so open it with "a". If a rollback '
                "has cut it, the rest is in the files beside it",
            )
        elif plan.layout.size == plan.layout.saved_size:
            plan.warnings.append(f"{path} was the file {mark['name']} and is {output.name}, so neither is cut back")
        return live
