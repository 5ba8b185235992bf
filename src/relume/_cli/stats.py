"""`relume stats`."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Any

from typer import Option

from relume._cli.arguments import Json, Locations
from relume._cli.curves import WIDTH, draw, read_curves
from relume._cli.output import Output, answering
from relume._cli.places import opened
from relume._engine.ledger import HANGS, KINDS, REPEATED, RESTARTS, ROLLBACKS, SAVES, STOPPED, USEFUL, Ledger
from relume._policy.schedule import daly_interval_s
from relume._text import count, some
from relume.errors import _OptionError

_NO_LEDGER = "there is no event log here. Only the run's own folder tells where its time has gone"
_LEGEND = {
    USEFUL: ("=", "useful"),
    SAVES: ("", "saves"),
    RESTARTS: (".", "starts and restarts"),
    REPEATED: ("x", "steps repeated after failures"),
    HANGS: ("H", "hangs"),
    ROLLBACKS: ("<", "rollbacks"),
    STOPPED: ("_", "stopped between jobs"),
}


def stats(
    locations: Locations,
    metrics: Annotated[
        list[str] | None, Option("--metric", metavar="NAME", help="Draw this metric. Repeatable.")
    ] = None,
    is_json: Json = False,
) -> None:
    """Draw a run's metrics, and show where its time has gone, what has failed, and how often to save.

    An archive has only the metrics. The rest is from the ledger of events that every node keeps in its folder.
    """
    with answering(is_json) as output, opened(output, locations, None) as place:
        mine = max(map(Ledger.read, place.storages), key=lambda each: each.count)
        ledger = Ledger.of(max(place.group.all_gather("totals", vars(mine)), key=lambda each: each["count"]))
        found = read_curves(place, metrics or ())
        if not ledger.count and not found["curves"]:
            place.look()
            raise _OptionError(f"{place.folders} has no event log. Name the run's own folder, and not its archive.")
        summary = _summary(ledger) if ledger.count else {"missing": [_NO_LEDGER]}
        output.document(summary | found)
        for name, curve in found["curves"].items():
            for line in (*draw(name, curve), ""):
                output.line(line)
        if found["other_metrics"]:
            output.line(f"--metric also draws {some(found['other_metrics'], 12)}.")
            output.line()
        if ledger.count:
            _print(output, ledger, summary)
        for text in summary["missing"]:
            output.line(f"Incomplete: {text}.")


def _summary(ledger: Ledger) -> dict[str, Any]:
    seconds, wall_s = ledger.seconds, sum(ledger.seconds.values())
    active_s = wall_s - seconds[STOPPED]
    mtbf_s = every_s = None
    if ledger.failures and ledger.saves:
        mtbf_s = max((active_s - seconds[RESTARTS]) / ledger.failures, 1e-3)
        every_s = max(daly_interval_s(seconds[SAVES] / ledger.saves, mtbf_s), ledger.commit_s / ledger.saves)
    missing = [ledger.missing] if ledger.missing else []
    if ledger.doing == USEFUL:
        missing.append("the last job has logged no end, so it is still running or was killed")
    if (unlisted := ledger.failures - sum(each["kind"] in ("failure", "hang") for each in ledger.incidents)) > 0:
        missing.append(f"the totals include {count(unlisted, 'failure')} too old to be listed")
    return {
        "wall_s": wall_s,
        "useful_share": seconds[USEFUL] / active_s if active_s else None,
        "seconds": seconds,
        **{name: getattr(ledger, name) for name in ("step", "jobs", "saves", "failures", "incidents")},
        "mtbf_s": mtbf_s,
        "suggested_every_s": every_s,
        "timeline": [dict(zip(("start", "end", "kind"), each, strict=True)) for each in ledger.spans],
        "missing": missing,
    }


def _duration(seconds: float) -> str:
    unit, length_s = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{seconds / length_s:.1f} {unit}"


def _clock(time: float) -> str:
    return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"


def _timeline(ledger: Ledger) -> str:
    """Each column shows what went on at its middle."""
    times = (ledger.first + (ledger.last - ledger.first) * (at + 0.5) / WIDTH for at in range(WIDTH))
    kinds = (next((kind for start, end, kind in ledger.spans[::-1] if start <= each < end), USEFUL) for each in times)
    return "".join(_LEGEND[kind][0] for kind in kinds)


def _print(output: Output, ledger: Ledger, summary: dict[str, Any]) -> None:
    wall_s, seconds = summary["wall_s"], ledger.seconds
    output.line(
        f"{_duration(wall_s)} of wall time, {count(ledger.jobs, 'job')} and {count(ledger.saves, 'save')}, up to "
        f"step {ledger.step}. {summary['useful_share'] or 0:.1%} of the time at work was useful."
    )
    output.line()
    rows = ([*_LEGEND[kind], _duration(seconds[kind]), f"{seconds[kind] / (wall_s or 1):.1%}"] for kind in KINDS)
    output.table(("", "spent on", "time", "share"), rows)
    output.line()
    output.line(_timeline(ledger))
    output.line(_clock(ledger.first) + _clock(ledger.last).rjust(WIDTH - len(_clock(ledger.first))))
    output.line()
    output.table(
        ("when", "what", "step", "cause", "ranks", "nodes"),
        (
            [_clock(each["time"]), each["kind"], each["step"], each["cause"]]
            + [some(list(map(str, each[name])), 4) for name in ("ranks", "nodes")]
            for each in ledger.incidents
        ),
    )
    if every_s := summary["suggested_every_s"]:
        every = f"{every_s / 60:.0f}min" if every_s >= 120 else f"{every_s:.2g}s" if every_s < 10 else f"{every_s:.0f}s"
        output.line(f'A failure every {_duration(summary["mtbf_s"])} calls for every="{every}".')
    else:
        output.line("There is no every= to suggest until a job has both saved and died.")
