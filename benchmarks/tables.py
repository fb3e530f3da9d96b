"""The results as Markdown."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

from benchmarks.cases import Result
from benchmarks.suites import SUITES

Line = dict[str, str]


def number(value: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.{1 if value >= 9.995 else 2 if value >= 0.9995 else 3}f}"


def ratio(top: Result, bottom: Result, key: str) -> float | None:
    """None unless both were measured, and both are right."""
    if "failure" in top or "failure" in bottom or not top.get(key) or not bottom.get(key):
        return None
    return float(top[key] / bottom[key])


def heading(run: Result) -> str:
    machine = run["machine"]
    if machine["device"] == "cuda":
        floor = f"(2 x live + total) bytes of logits at the measured {machine['bytes_per_second'] / 1e9:,.0f} GB/s"
    else:
        floor = f"two exp passes over the live logits at the measured {machine['exp_per_second'] / 1e9:.2f} G/s"
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"## {title(run)}\n\n{versions}.\n\n"
        "Times are medians, with the interquartile range in brackets. Memory is the peak beyond the inputs. "
        f'The floor is {floor}. "Occupied" is the share of live cells with an occupancy above 1e-8, '
        'and "scored" the share whose logits the fused joiner makes in its forward pass.\n'
    )


def title(run: Result) -> str:
    machine = run["machine"]
    hardware = str(machine.get("gpu") or f"{machine['cpu']}, {machine['threads']} threads")
    return hardware + (" (--quick: tiny shapes, not a measurement)" if run["quick"] else "")


def section(suite: str, records: Sequence[Result]) -> str:
    lines = {"memory": _memory, "host": _figures, "tune": _tuning}.get(suite, _comparison)(records)
    columns = list(dict.fromkeys(column for line in sorted(lines, key=len, reverse=True) for column in line))
    cells = [columns, ["---"] * len(columns), *([line.get(column, "") for column in columns] for line in lines)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in cells)
    notes = "".join(
        f"- {record['title']}: {label} {result['failure'].splitlines()[0][:200]}\n"
        for record in records
        for label, result in (*record["results"].items(), ("counting its cells", record))
        if "failure" in result
    )
    notes += "".join(
        f"- {record['name']}: step / empty step = "
        + "; ".join(f"{number(value)} with {name}" for name, value in result["over_empty"].items())
        + "\n"
        for record in records
        for result in record["results"].values()
        if "over_empty" in result
    )
    return f"### {suite}\n\n{inspect.getdoc(SUITES[suite])}\n\n{table}" + (notes and f"\n{notes}")


def _case(record: Result) -> Line:
    return {"case": record["title"], "B, T, U, V": ", ".join(map(str, record["sizes"]))}


def _failure(result: Result) -> str:
    return str(result.get("failure", "").partition(":")[0])


def _first(record: Result) -> Result:
    return next(iter(record["results"].values()))


def _comparison(records: Sequence[Result]) -> list[Line]:
    firsts, lines = {record["title"]: _first(record) for record in records}, []
    for record in records:
        line, results, ratios = _case(record), record["results"], {}
        if "hidden" in record:
            line["H"] = str(record["hidden"])
        line |= {share: f"{record[share]:.1%}" for share in ("scored", "occupied") if share in record}
        if "floor_ms" in record:
            line["floor ms"] = number(record["floor_ms"])
        for label, result in results.items():
            line[f"{label} ms"] = _failure(result) or f"{number(result['ms'])} ({result['spread']:.0%})"
            if "peak_bytes" in result and label not in ("check=False", "CUDA graph"):
                line[f"{label} MB"] = number(result["peak_bytes"] / 1e6)
            if "same_path" in result:
                line["same path"] = f"{result['same_path']:.2%}"
            if record["suite"] == "large-joint" and "process_bytes" in result:
                line["whole process MB"] = number(result["process_bytes"] / 1e6)
        ours = {label: result for label, result in results.items() if not result["peer"]}
        peers = {label: result for label, result in results.items() if result["peer"]}
        for label, result in ours.items():
            ratios[f"{label} / floor"] = ratio(result, {"ms": record.get("floor_ms")}, "ms")
            ratios[f"{label} / matmul"] = ratio(result, {"ms": record.get("matmul_ms")}, "ms")
        for peer, theirs in peers.items():
            if record["suite"] != "joint":
                ratios[f"speed-up over {peer}"] = ratio(theirs, _first(record), "ms")
                continue
            for label, result in ours.items():
                ratios[f"{label} speed-up"] = ratio(theirs, result, "ms")
                ratios[f"{label} memory saving"] = ratio(theirs, result, "peak_bytes")
        base, name = firsts.get(record["baseline"], {}), "float32" if record["suite"] == "loss" else "base"
        ratios[f"time / {name}"] = ratio(_first(record), base, "ms")
        if record["suite"] in ("growth", "align"):
            ratios["memory / base"] = ratio(_first(record), base, "peak_bytes")
        lines.append(line | {column: f"{number(value)}x" for column, value in ratios.items() if value})
    return lines


def _memory(records: Sequence[Result]) -> list[Line]:
    return [
        _case(record)
        | {"logits MB": number(record["logits_bytes"] / 1e6)}
        | {
            label: _failure(result) or number(result.get("peak_bytes", float("nan")) / record["logits_bytes"])
            for label, result in record["results"].items()
        }
        for record in records
    ]


def _figures(records: Sequence[Result]) -> list[Line]:
    def listed(result: Result) -> str:
        return _failure(result) or "; ".join(f"{name}: {number(value)}" for name, value in result["figures"].items())

    return [
        _case(record) | {"step": label, "figures": listed(result)}
        for record in records
        for label, result in record["results"].items()
    ]


def _tuning(records: Sequence[Result]) -> list[Line]:
    def cell(record: Result, label: str) -> str:
        result = record["results"][label]
        relative = None if label == "default" else ratio(result, _first(record), "ms")
        return _failure(result) or (f"{relative:.3f}" if relative else f"{number(result['ms'])} ms")

    return [
        {"setting": label} | {record["title"]: cell(record, label) for record in records}
        for label in records[0]["results"]
    ]
