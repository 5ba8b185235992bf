"""python -m tests.simulator --schedules 100000 --flips 10000 --seed 1 --jobs 2"""

import argparse
import gc
import multiprocessing
import sys
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from random import Random

from tests.simulator.campaigns import SCENARIOS, Case, Tally, every_file, every_operation, run_cases
from tests.simulator.miniature import miniature

_BATCH = 50
_SHARES = {"losses": 500, "full": 500, "folders": 500, "loop": 500, "memory": 100, "deltas": 100}
"""Each of these campaigns gets one case for so many schedules."""


def _schedules(tally):
    return sum(count for (heading, _), count in tally.counts.items() if heading == "schedules")


def _run(names, tally, apply):
    for part in apply(run_cases, [names[at : at + _BATCH] for at in range(0, len(names), _BATCH)]):
        for name, _, text in part.violations[: max(0, 20 - len(tally.violations))]:
            print(f"--replay {name}\n  {text[:400]}", flush=True)
        tally.add(part)


def _sample(scenario, options):
    """Fewer cases of the scenarios that cost more."""
    names = list(every_operation(scenario))
    count = len(names) if options.exhaustive else options.schedules // 80 // SCENARIOS[scenario].setup.ranks
    return Random(options.seed).sample(names, min(count, len(names)))


def _soak(options):
    tally, start_s = Tally(), time.monotonic()
    with ExitStack() as stack:
        apply = map
        if options.jobs > 1:
            apply = partial(stack.enter_context(multiprocessing.get_context("fork").Pool(options.jobs)).imap)
        if not options.random_only:
            scenarios = [name for name, each in SCENARIOS.items() if each.setup.has_deltas or not options.deltas]
            _run([name for scenario in scenarios for name in _sample(scenario, options)], tally, apply)
        if not options.deltas:
            _run([] if options.random_only else list(every_file()), tally, apply)
            _run([f"flip:{options.seed}-{number}" for number in range(options.flips)], tally, apply)
            for campaign, share in _SHARES.items():
                _run([f"{campaign}:{options.seed}-{at}" for at in range(options.schedules // share)], tally, apply)
        done = 0
        while (left := options.schedules - _schedules(tally)) > 0:
            count = min(left // 8 + 1, 2000)
            _run(
                [
                    f"{'deltas' if options.deltas else 'history'}:{options.seed}-{done + number}"
                    for number in range(count)
                ],
                tally,
                apply,
            )
            done += count
            print(f"{_schedules(tally):,} schedules after {time.monotonic() - start_s:.0f} s", file=sys.stderr)
    for heading in sorted({heading for heading, _ in tally.counts}):
        rows = {kind: count for (each, kind), count in sorted(tally.counts.items()) if each == heading}
        print(f"{heading}: {sum(rows.values()):,}")
        print("".join(f"  {count:9,}  {kind}\n" for kind, count in rows.items()), end="")
    kinds = Counter(kind for _, kind, _ in tally.violations)
    print(f"violations: {len(tally.violations)} {dict(kinds) or ''}\ntook {time.monotonic() - start_s:.0f} s")
    return tally


def _replay(name):
    case = Case(name if ":" in name else f"history:{name}", Tally()).run()
    if case.world is not None:
        print(case.world.setup, *case.world.story, sep="\n")
    print(*[text for _, _, text in case.tally.violations] or ["no violation"])
    return case.tally


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description="Run Relume under simulated faults.")
    parser.add_argument("--schedules", type=int, default=100_000, help="add random schedules up to this many in all")
    parser.add_argument("--flips", type=int, default=10_000, help="single bit flips, which do not count as schedules")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1, help="processes; the counts do not depend on it")
    parser.add_argument("--random-only", action="store_true", help="leave out every-operation and every-file cases")
    parser.add_argument("--deltas", action="store_true", help="only runs whose archive has deltas")
    parser.add_argument("--exhaustive", action="store_true", help="run all every-operation cases, not a sample")
    parser.add_argument("--replay", metavar="SEED", help="run one case, named as in a violation, and tell its story")
    options = parser.parse_args(arguments)
    with miniature():
        tally = _replay(options.replay) if options.replay else _soak(options)
    return 1 if tally.violations else 0


if __name__ == "__main__":
    gc.freeze()
    sys.exit(main())
