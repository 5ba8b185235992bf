"""Which piece lies where in which file. That is worked out once, and kept while the pieces stay as they are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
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
    """One rank's files. It follows from the specs alone and holds no memory, so equal specs can't make it stale."""

    def __init__(self, specs: list[Spec], rank: int) -> None:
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
            members[label].append(number)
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

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._recent: list[SavePlan] = []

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
        plan = next((each for each in self._recent if each.specs == specs), None) or SavePlan(specs, self._rank)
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
