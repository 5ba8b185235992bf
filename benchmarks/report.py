"""The results as tables, against their targets, and as the README's chart."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from benchmarks.measure import Results

_GPU_LOOPS = ("GPU-bound loop", "host-bound loop")
_SMALL = ("5,000 small", "20,000 small")
_SCHEMES = ("partner:2 on 2", "xor:3 on 3", "partner:2 on 8", "xor:4 on 8", "partner:2+xor:4 on 8", "rs:5+3 on 8")

# What is compared: the numerator, the denominator if it is a ratio, and the bound.
_TARGETS: list[tuple[str, str, str | None, str, float]] = [
    *((f"{loop} / time lost, s", "Relume, device_staging", "bare path", "≤", 1.5) for loop in _GPU_LOOPS),
    *((f"{loop} / time lost, s", "DCP at its best", "Relume", ">", 1) for loop in _GPU_LOOPS),
    ("GPU-bound loop / until committed, s", "Relume, device_staging", "bare path", "≤", 2),
    ("large on cuda / cached restore, s", "DCP", "Relume", "≥", 2),
    ("training / stall, s", "Relume's first", "Relume", "≤", 1.5),
    ("large / stall, s", "Relume", "warm copy", "≤", 1.25),
    ("large / blocking save, s", "Relume", "raw write", "≤", 1.1),
    ("large / blocking save, s", "DCP", "Relume", "≥", 1.6),
    ("large / cold restore, s", "DCP", "Relume", "≥", 2),
    ("large / cached restore, s", "safetensors", "Relume", "≥", 0.8),
    ("cached weights / restore, s", "safetensors", "Relume", "≥", 0.9),
    ("cached 5,000 small / restore, s", "safetensors", "Relume", "≥", 1),
    ("large / MiB beyond staging=", "Relume", None, "≤", 64),
    *((f"{state} / blocking save, s", "safetensors", "Relume", ">", 1) for state in _SMALL),
    *((f"{state} / cached restore, s", "safetensors", "Relume", ">", 1) for state in _SMALL),
    *((f"{state} / µs a tensor beyond the copy", "Relume", None, "≤", 5) for state in _SMALL),
    *(
        (f"objects that the {maker} made / {measure}, s", "Relume", "pickle", "≤", 10)
        for measure in ("save", "restore")
        for maker in ("script", "run")
    ),
    ("FSDP2 / blocking save, s", "DCP", "Relume", "≥", 1.5),
    ("FSDP2 / restore on 2, s", "DCP", "Relume", "≥", 1.5),
    ("FSDP2 / restore on 3, s", "DCP", "Relume", "≥", 1.5),
    *((f"{scheme} ranks / protected save, s", "Relume", "raw write", "≤", 1.5) for scheme in _SCHEMES),
    ("archived table / MiB sent", "deltas", "whole", "≤", 0.125),
    ("archived bf16 / MiB sent", "deltas", "whole", "≤", 0.1),
    ("archived dense / MiB sent", "deltas", "whole", "≤", 1.02),
    ("archived dense / time to send, s", "deltas", "whole", "≤", 1.1),
    *((f"archived {state} / restore, s", "deltas", "whole", "≤", 2) for state in ("table", "bf16")),
]


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def tables(results: Results) -> str:
    rows: dict[str, list[str]] = {}
    for key, samples in results.samples.items():
        measure, _, contender = key.rpartition(" / ")
        spread = f" ({_number(min(samples))}–{_number(max(samples))})" if len(samples) > 1 else ""
        rows.setdefault(measure, []).append(f"{contender} **{_number(results.median(key))}**{spread}")
    lines = ["| Measure | Of | Measured | Target | |", "|---|---|---|---|---|"]
    for measure, over, under, relation, bound in _TARGETS:
        with suppress(KeyError):
            ratio = results.median(f"{measure} / {over}") / (results.median(f"{measure} / {under}") if under else 1)
            verdict = "met" if (ratio <= bound if relation == "≤" else ratio >= bound) else "**missed**"
            title = measure.replace(" / ", ": ").removesuffix(", s")
            compared = f"{over} ÷ {under}" if under else over
            lines.append(f"| {title} | {compared} | {ratio:.2f} | {relation} {bound} | {verdict} |")
    lines += ["", "| Measure | Median (least–most) |", "|---|---|"]
    lines += [f"| {measure.replace(' / ', ': ')} | {'; '.join(cells)} |" for measure, cells in rows.items()]
    return "\n".join(lines)


def chart(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    panels = {
        "Training time lost to a save": "a core spare / time lost, s",
        "Blocking save": "large / blocking save, s",
        "Restore": "large / cached restore, s",
    }
    figure, axes = plt.subplots(1, len(panels), figsize=(11, 2.8), layout="constrained")
    for axis, (title, measure) in zip(axes, panels.items(), strict=True):
        keys = [key for key in results.samples if key.startswith(f"{measure} / ")]
        medians = {key.rpartition(" / ")[2]: results.median(key) for key in keys}
        names = sorted(medians, key=medians.__getitem__, reverse=True)
        colours = ["#d9730d" if "Relume" in n else "#cfcfcf" if n[:3] in ("raw", "bar") else "#6b8299" for n in names]
        axis.bar_label(axis.barh(names, [medians[name] for name in names], color=colours), fmt="%.2f", padding=3)
        axis.set(title=title, xticks=[], xlim=(0, max(medians.values()) * 1.2))
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Seconds for GPT-2 small with Adam (1.49 GB), all synced; only Relume verifies checksums", size=10)
    figure.savefig(path, dpi=110)
