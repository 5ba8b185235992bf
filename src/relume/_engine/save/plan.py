"""Which piece lies where in which file. That is worked out once, and kept while the pieces stay as they are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import accumulate
from math import prod

from relume._format import names
from relume._format.container import Header
from relume._format.document import dumps
from relume._format.manifest import IDS
from relume._format.sizes import sizes
from relume._plan.boxes import Extent
from relume._state.memory import word_bytes
from relume._state.snapshot import Block

TINY_BYTES = 16 << 10
"""A piece below this takes less time to copy than to arrange a copy for."""
_UNSTEADY = "large9"
"""A label that no large piece gets, since there are at most seven of those."""

Spec = tuple[str, int | None, bool, str, list[int], list[int], Extent, int]
"""A piece without its memory: key, owner, whether it is frozen, dtype, the array's shape, offset, shape, item size."""


class FilePlan:
    """One data file of a save."""

    def __init__(self, label: str, numbers: list[int], specs: list[Spec], piece_bytes: list[int]) -> None:
        self.numbers = numbers
        """Its pieces, in order, as indices into the snapshot's list."""
        self.specs = [specs[number] for number in numbers]
        self.sizes = [piece_bytes[number] for number in numbers]
        *self.starts, self.size_bytes = accumulate(self.sizes, initial=0)
        self._label = label

    @cached_property
    def by_size(self) -> tuple[list[int], list[int], list[int]]:
        """The numbers and the starts of the tiny pieces, and the numbers of the others."""
        tiny = [at for at, size_bytes in enumerate(self.sizes) if size_bytes < TINY_BYTES]
        others = [
            number for number, size_bytes in zip(self.numbers, self.sizes, strict=True) if size_bytes >= TINY_BYTES
        ]
        return [self.numbers[at] for at in tiny], [self.starts[at] for at in tiny], others

    @cached_property
    def dtype_changes(self) -> list[int]:
        """The indices of the pieces whose dtype is not that of the one before, and then the number of pieces."""
        specs = self.specs
        return [*(at for at in range(1, len(specs)) if specs[at][3] != specs[at - 1][3]), len(specs)]

    @cached_property
    def header(self) -> Header:
        tensors = []
        for (key, owner, _, dtype, whole, offset, shape, item_bytes), size_bytes in zip(
            self.specs, self.sizes, strict=True
        ):
            title = key if owner is None or list(shape) == whole else f"{key}@{','.join(map(str, offset))}"
            tensors.append((title, dtype, shape, item_bytes, size_bytes))
        return Header(tensors, self._label == names.MAIN)


class SavePlan:
    """One rank's files. It holds no memory, so equal specs can't make it stale."""

    def __init__(self, specs: list[Spec], rank: int, unsteady: Collection[str] = ()) -> None:
        """The small pieces of the arrays with the keys `unsteady` get a file of their own."""
        self.specs = specs
        self._rank = rank
        piece_bytes = [prod(spec[6]) * spec[7] for spec in specs]
        order: Sequence[int] = range(len(specs))
        if len({spec[7] for spec in specs}) > 1:  # wide words come first, so that none straddles two blocks
            order = sorted(order, key=lambda number: -word_bytes(specs[number][7]))
        members: defaultdict[str, list[int]] = defaultdict(list, {names.MAIN: []})
        has_ids = any(spec[2] and spec[0].startswith(IDS) for spec in specs)
        labels = _file_labels([(piece_bytes[each], specs[each][2]) for each in order], has_ids)
        for number, label in zip(order, labels, strict=True):
            members[_UNSTEADY if label == names.MAIN and specs[number][0] in unsteady else label].append(number)
        self.files = {label: FilePlan(label, numbers, specs, piece_bytes) for label, numbers in members.items()}
        self.size_bytes = sum(piece_bytes)

    @cached_property
    def listing(self) -> str:
        """The pieces as the manifest has them."""
        return dumps(
            {
                label: [
                    (key, self._rank if owner is None else owner, offset, shape, item_bytes)
                    for key, owner, _, _, _, offset, shape, item_bytes in file.specs
                ]
                for label, file in self.files.items()
                if file.specs
            }
        )


class Planner:
    """A cache of two plans: a save has one as it is staged, and may have another once the ranks have compared."""

    def __init__(self, rank: int, keeps_places: bool) -> None:
        """With `keeps_places`, arrays that appear or change their shape don't move the others, as deltas need."""
        self._rank, self._keeps_places = rank, keeps_places
        self._recent: list[SavePlan] = []
        self._steady: dict[str, tuple[str, list[int]]] = {}
        """The dtype and shape of each array that has kept its place."""

    def _unsteady(self, specs: list[Spec]) -> set[str]:
        if not self._keeps_places:
            return set()
        forms = {spec[0]: (spec[3], spec[4]) for spec in specs}
        new_bytes = sum(prod(spec[6]) * spec[7] * (1 if spec[0] not in self._steady else -1) for spec in specs)
        if new_bytes > 0:  # most of it is new, as at first and once an optimizer has got its state
            self._steady = forms
        # One that has changed its shape stays known, or it would count as new.
        self._steady = {key: form if forms.get(key) == form else ("", []) for key, form in self._steady.items()}
        return {key for key, form in forms.items() if self._steady.get(key) != form}

    def plan(self, pieces: Sequence[Block]) -> SavePlan:
        specs: list[Spec] = [
            (
                array.key,
                array.owner,
                array.is_frozen,
                leaf["dtype"],
                leaf["shape"],
                offset,
                memory.shape,
                memory.item_bytes,
            )
            for array, offset, memory in pieces
            for leaf in [array.nodes[0]]
        ]
        plan = next((each for each in self._recent if each.specs == specs), None)
        plan = plan or SavePlan(specs, self._rank, self._unsteady(specs))
        self._recent = [plan, *(each for each in self._recent if each is not plan)][:2]
        return plan


def _file_labels(pieces: Sequence[tuple[int, bool]], has_ids: bool) -> list[str]:
    """The file for each piece (size in bytes, whether it is frozen).

    Only whole files are shared between checkpoints, so what is likely to stay the same is kept apart:
    frozen parameters and ids, and any piece that is a large part of the whole.
    """
    large_bytes = max(sizes.shareable_from_bytes, sum(size_bytes for size_bytes, _ in pieces) // 8 + 1)
    least_bytes = sizes.shareable_from_bytes // (256 if has_ids else 1)
    has_frozen = sum(size_bytes for size_bytes, frozen in pieces if frozen) >= least_bytes
    labels = []
    large = 0
    for size_bytes, frozen in pieces:
        if frozen and has_frozen:
            labels.append("frozen")
        elif size_bytes >= large_bytes:
            labels.append(f"large{large}")
            large += 1
        else:
            labels.append(names.MAIN)
    return labels
