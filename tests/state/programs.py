"""Generated programs that rearrange a graph of objects. Each must end alike with and without resumes.

    python -m tests.state.programs --count 10000 --seed 1

A program builds a random graph, keeps some references of its own into it, and in each step mutates, rebinds, moves,
shares, and makes cycles and views. It is run whole with no Checkpointer, and again with restarts and a rollback. A
failure is shrunk, and printed with the options that replay it.
"""

import argparse
import dataclasses
import logging
import random
import shutil
import tempfile
import time
import warnings
from collections import OrderedDict, defaultdict, deque, namedtuple
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import relume

STEPS = 8
Pair = namedtuple("Pair", "left right")


class Thing:
    def __init__(self, serial):
        self.serial, self.x = serial, 0

    def double(self, value):
        return 2 * value


class Slotted:
    __slots__ = ("a", "b", "c", "serial", "x")
    __init__ = Thing.__init__


class Keyed(Thing):
    def __hash__(self):
        return self.serial

    def __eq__(self, other):
        return type(other) is Keyed and self.serial == other.serial


class History(list):
    pass


@dataclasses.dataclass(frozen=True)
class Phase:
    """A constant, as are a dict with the key "constant" and an array of int16."""

    heat: float


def halve(value):
    return value / 2


THINGS, SEQUENCES = (Thing, Slotted, Keyed), (list, deque, History)
TABLES = (dict, OrderedDict, defaultdict)


def is_constant(value):
    is_table = type(value) is dict and "constant" in value
    return is_table or type(value) is Phase or (type(value) is np.ndarray and value.dtype == np.int16)


def slots_of(value):
    """Its keys and values, in an order that no process changes."""
    if isinstance(value, THINGS):
        return [(name, getattr(value, name)) for name in ("a", "b", "c", "serial", "x") if hasattr(value, name)]
    if isinstance(value, dict):
        return [(name, each) for key, item in value.items() for name, each in (("key", key), ("value", item))]
    if isinstance(value, (set, frozenset)):
        return list(enumerate(sorted(value, key=lambda each: each.serial)))
    if isinstance(value, (list, deque, tuple)) or (isinstance(value, np.ndarray) and value.dtype == object):
        return [*enumerate(value), *getattr(value, "__dict__", {}).items()]
    return [("self", value.__self__)] if hasattr(value, "__func__") else []


def has_identity(value):
    is_plain = type(value) in (tuple, frozenset) and not any(map(has_identity, value))
    return not is_plain and not isinstance(value, (int, float, str, type(None)))


def reachable(*roots):
    found, seen = [], set()
    for value in (waiting := list(roots)):
        if has_identity(value) and id(value) not in seen:
            seen.add(id(value))
            found.append(value)
            waiting += [each for _, each in slots_of(value)]
    return found


def outline(*roots):
    """Values, ties, and which arrays share memory."""
    found = reachable(*roots)
    numbers = {id(each): at for at, each in enumerate(found)}
    arrays = [each for each in found if type(each) is np.ndarray and each.dtype != object]

    def name(value):
        return f"#{numbers[id(value)]}" if has_identity(value) else repr(value)

    def line(value):
        if type(value) is np.ndarray and value.dtype != object:
            return value.tolist(), [name(each) for each in arrays if np.shares_memory(each, value)]
        if isinstance(value, np.random.Generator):
            return value.bit_generator.state
        return value(8) if callable(value) else value if type(value) is Phase else None

    lines = [(name(each), type(each).__name__, line(each), [(k, name(v)) for k, v in slots_of(each)]) for each in found]
    return [[*map(name, roots)], *lines]


class Editor:
    """One random change after another. What it does depends only on its seed and on the graph."""

    def __init__(self, seed, state, held, constants, own):
        self.chance, self.state, self.constants, self.own = random.Random(seed), state, constants, own
        self.all = reachable(state, *held)
        self.serial = self.chance.getrandbits(40)

    def pick(self, *kinds):
        found = [each for each in self.all if not is_constant(each) and isinstance(each, kinds or object)]
        return self.chance.choice(found) if found else None

    def numbers(self):
        found = [each for each in self.all if type(each) is np.ndarray and each.dtype == float]
        return self.chance.choice(found) if found else np.zeros(4)

    def value(self):
        chance = self.chance
        makers = [
            lambda: chance.choice([1, 2.5, "text", None, (1, 2), 1 << 70]),
            *[self.pick] * 4,
            lambda: chance.choice(self.constants),
            lambda: chance.choice(THINGS)(self.serial),
            lambda: chance.choice(SEQUENCES)([self.pick(), 1][: chance.randrange(3)]),
            lambda: chance.choice([dict, OrderedDict, lambda **named: defaultdict(list, named)])(a=self.pick()),
            lambda: chance.choice([set, frozenset])(filter(None, [self.pick(*THINGS)])),
            lambda: chance.choice([tuple, Pair._make])([self.pick(), self.pick()]),
            lambda: np.arange(float(chance.choice([4, 6]))) + chance.randrange(9),
            lambda: self.numbers() + 1,
            self.view,
            self.view,
            lambda: np.random.default_rng(self.serial),
            self.objects,
            lambda: getattr(self.pick(Thing), "double", halve),
        ]
        return chance.choice(makers)()

    def objects(self):
        made = np.empty(2, object)
        made[0] = self.pick()
        return made

    def view(self):
        base = self.numbers()
        views = [base[1:], base[::2], base[::-1], base.view(), base.T, base[:2]]
        views += [base.reshape(2, -1)] if base.size % 2 == 0 and base.ndim == 1 else []
        return self.chance.choice([each for each in views if each.size])

    def put(self, holder, value):
        chance = self.chance
        if isinstance(holder, THINGS):
            setattr(holder, chance.choice("abc"), value)
        elif isinstance(holder, dict):
            holder[chance.choice(["a", "b", "c", 0, self.pick(*THINGS) or "d"])] = value
        elif isinstance(holder, set):
            holder.update(filter(None, [self.pick(*THINGS)]))
        elif type(holder) is History and chance.random() < 0.3:
            holder.note = value
        elif len(holder) and (chance.random() < 0.5 or type(holder) is np.ndarray):
            holder[chance.randrange(len(holder))] = value
        else:
            holder.append(value)

    def holder(self):
        kinds = (*THINGS, *SEQUENCES, *TABLES, set)
        found = [
            each for each in self.all if isinstance(each, kinds) or (type(each) is np.ndarray and each.dtype == object)
        ]
        return self.chance.choice([self.state, *(each for each in found if not is_constant(each))])

    def store(self):
        self.put(self.holder(), self.value())

    def mutate(self):
        value = self.chance.choice([self.pick(), self.numbers(), *self.own])
        if is_constant(value):
            return
        if isinstance(value, THINGS):
            value.x += 1
        elif type(value) is np.ndarray and value.dtype == float:
            value += 1
            value[0] *= 2
        elif isinstance(value, np.random.Generator):
            value.random()
        elif isinstance(value, SEQUENCES):
            value.reverse()

    def remove(self):
        holder = self.holder()
        if isinstance(holder, THINGS) and hasattr(holder, name := self.chance.choice("abc")):
            delattr(holder, name)
        elif isinstance(holder, dict) and holder:
            del holder[self.chance.choice(list(holder))]
        elif isinstance(holder, set) and holder:
            holder.remove(self.chance.choice(slots_of(holder))[1])
        elif isinstance(holder, SEQUENCES) and holder:
            del holder[self.chance.randrange(len(holder))]

    def swap(self):
        if len(keys := list(self.state)) > 1:
            one, other = self.chance.sample(keys, 2)
            self.state[one], self.state[other] = self.state[other], self.state[one]

    def follow(self):
        self.own[self.chance.randrange(len(self.own))] = self.pick()

    def advance(self):
        """As in `u = state["u"] = advance(u)`."""
        if type(self.own[0]) is np.ndarray and self.own[0].dtype == float:
            self.own[0] = self.state["u"] = self.own[0] * 1.5

    def change(self):
        changes = [self.store] * 5 + [self.mutate] * 3 + [self.remove, self.swap, self.follow, self.advance]
        self.chance.choice(changes)()


@dataclasses.dataclass(frozen=True)
class Program:
    """The seeds of the changes that build the state and of those in each step, and what befalls the run."""

    building: tuple
    steps: tuple
    ends: tuple
    """The steps at which a job ends, and the next begins."""
    rollback: tuple | None
    """From which step to which."""

    @classmethod
    def of(cls, seed):
        chance = random.Random(seed)

        def seeds(most):
            return tuple(chance.getrandbits(32) for _ in range(chance.randint(most // 3, most)))

        back = chance.randint(2, STEPS)
        ends = tuple(sorted(chance.sample(range(1, STEPS), chance.randint(2, 3))))
        return cls(seeds(24), tuple(seeds(6) for _ in range(STEPS)), ends, (back, chance.randint(1, back - 1)))

    def build(self):
        def scale(value):
            return 3 * value

        state, held, own = {"u": np.arange(4.0)}, [], [None] * 3
        constants = [Phase(1.0), Phase(2.0), {"constant": 1}, np.arange(3, dtype=np.int16), halve, scale, lambda x: -x]
        for seed in self.building:
            Editor(seed, state, held, constants, own).store()
        chance, found = random.Random(len(self.building)), reachable(state)
        held += chance.sample(found, min(len(found), chance.randrange(4)))
        return state, held, constants, [state["u"], chance.choice(found), None]

    def job(self, folder=None, total=STEPS, rollback=None):
        state, held, constants, (u, v, w) = self.build()

        def step(number, own):
            for seed in self.steps[number - 1]:
                Editor(seed, state, held, constants, own).change()
                # What only a variable holds is not tracked.
                known = {*map(id, reachable(state, *held))}
                own[:] = [each if each is None or id(each) in known else state for each in own]
            return own

        if folder is None:
            for number in range(1, total + 1):
                u, v, w = step(number, [u, v, w])
            return outline(state, held, constants, u, v, w)
        with relume.Checkpointer(folder, keep=None, background=False, group="self") as ckpt:
            ckpt.track(state=state)
            for number in ckpt.steps(total):  # which saves the last
                u, v, w = step(number, [u, v, w])
                if rollback and number == rollback[0]:
                    ckpt.resume(step=rollback[1])
                    rollback = None
                elif rollback and number == rollback[1]:
                    ckpt.save(number)
        return outline(state, held, constants, u, v, w)

    def fault(self):
        """What is wrong with its resumes, if anything."""
        folder = tempfile.mkdtemp(prefix="relume-program-")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", relume.CheckpointWarning)
                for total in (*self.ends, STEPS):
                    found = self.job(folder, total, self.rollback)
        except (relume.CheckpointError, relume.CheckpointWarning) as error:
            return f"{type(error).__name__}: {error}"
        finally:
            shutil.rmtree(folder)
        pairs = zip(self.job(), [*found, None], strict=False)
        return next((f"{want} came back as {got}" for want, got in pairs if want != got), None)

    def smaller(self):
        yield from [dataclasses.replace(self, rollback=None)] * bool(self.rollback)
        yield from (dataclasses.replace(self, ends=_without(self.ends, at)) for at in range(len(self.ends)))
        for number, seeds in reversed(list(enumerate(self.steps))):
            for rest in ((), *(_without(seeds, at) for at in range(len(seeds)))) if seeds else ():
                yield dataclasses.replace(self, steps=(*self.steps[:number], rest, *self.steps[number + 1 :]))
        for at in reversed(range(len(self.building))):
            yield dataclasses.replace(self, building=_without(self.building, at))

    def shrunk(self):
        program = self
        while smaller := next((each for each in program.smaller() if each.fault()), None):
            program = smaller
        return program


def _without(items, at):
    return (*items[:at], *items[at + 1 :])


def fault_of(seed):
    logging.getLogger("relume").setLevel("ERROR")
    return Program.of(seed).fault()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1, help="of the first program; the others follow it")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--shrink", type=int, default=3, help="how many of the failures")
    options = parser.parse_args()
    logging.getLogger("relume").setLevel("ERROR")
    seeds, start_s = range(options.seed, options.seed + options.count), time.monotonic()
    with ProcessPoolExecutor(options.jobs) as pool:
        failed = [
            (seed, fault) for seed, fault in zip(seeds, pool.map(fault_of, seeds, chunksize=10), strict=True) if fault
        ]
    print(f"{len(seeds) - len(failed)} of {len(seeds)} programs are exact ({time.monotonic() - start_s:.0f} s)")
    for at, (seed, fault) in enumerate(failed[:30]):
        print(f"--seed {seed} --count 1: {fault[:300]}")
        if at < options.shrink:
            program = Program.of(seed).shrunk()
            print(f"  {program}\n  {program.fault()}")
            for total in range(STEPS + 1):
                if not total or program.steps[total - 1]:
                    print(f"  after step {total}: {program.job(total=total)}")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
