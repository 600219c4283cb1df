"""The harness's rows as text."""

import math
import statistics

from benchmarks.harness import fastest


def failed(row):
    """Whether one of our runs gave no right answer."""
    return any("failed" in record or "over" in record for record in row["ours"].values())


def progress(row):
    """One line for a finished row, with every peer."""
    cells = [f"{heading} {cell}" for heading, cell in _cells(row).items() if cell]
    peers = [f"{name} {_time(r)}" for rs in row["peers"].values() for name, r in rs.items()]
    return ", ".join(cells).removeprefix("case ") + f"\n    {'; '.join(peers)}" * bool(peers)


def render(title, report):
    """A Markdown table, worst row first, and what was left out of it."""
    rows = sorted(report["rows"], key=_merit)
    cells = [_cells(row) for row in rows]
    headings = [heading for heading in cells[0] if any(line[heading] for line in cells)]
    grid = [headings, ["---"] * len(headings)]
    grid += [[line[heading].replace("|", "\\|") for heading in headings] for line in cells]
    lines = [title.splitlines()[0], ""]
    lines += [f"Size {report['size']:g}, seed {report['seed']}; {report['machine']}.", ""]
    lines += [f"| {' | '.join(line)} |" for line in grid] + [""]

    ratios = [ratio for row in rows if "cost" not in row and (ratio := _ratio(row))]
    if len(ratios) > 1 and len(ratios) == len(rows):
        mean = statistics.geometric_mean(ratios)
        lines += [f"Geometric mean of {len(ratios)} ratios: {mean:.3g}x.", ""]
    absent = {}
    for row in rows:
        for name, record in (item for rs in row["peers"].values() for item in rs.items()):
            if "skipped" in record or "failed" in record:
                absent.setdefault(f"{name}, {_time(record)}", []).append(row["name"])
    return "\n".join(lines + [f"- {why}: {'; '.join(names)}" for why, names in absent.items()])


def _sides(row, precision=None):
    """Our record, and the fastest peer's name and record."""
    precision = precision or next(iter(row["ours"]))
    return row["ours"].get(precision, {}), *fastest(row["peers"].get(precision, {}))


def _ratio(row, precision=None):
    ours, _, peer = _sides(row, precision)
    return peer.get("seconds", peer.get("over", 0)) / ours.get("seconds", math.inf)


def _merit(row):
    """Failures first; then by ratio, or by the room under a cost's limit; then by first call."""
    merit = _ratio(row)
    if "cost" in row:
        merit = (row["target"] or 0) / (row["cost"][1] or math.inf)
    return not failed(row), merit or math.inf, -_sides(row)[0].get("first", 0)


def _cells(row):
    ours, name, peer = _sides(row)
    single = _sides(row, "float32")[0] if len(row["ours"]) > 1 else {}
    ratio, goal = _speedup(row), row["target"]
    target = goal and f"{goal:g}x" + " (missed)" * (0 < _ratio(row) < goal)
    if "cost" in row:
        label, cost = row["cost"]
        ratio = f"{cost:.4g} {label}" if cost else ""
        target = goal and f"≤ {goal:g}" + " (missed)" * ((cost or 0) > goal)
    return {
        "case": row["name"],
        "ours": _time(ours),
        "against": f"{name}: {_time(peer)}" if name else "",
        "ratio": ratio,
        "target": target or "",
        "first call": _seconds(ours["first"]) if "first" in ours else "",
        "extra memory": f"{ours['memory'] / 1e6:,.0f} MB" if "memory" in ours else "",
        "error": f"{ours['error']:.0e}" if "error" in ours else "",
        "float32": _time(single),
        "float32 first call": _seconds(single["first"]) if single.get("first") else "",
        "float32 ratio": _speedup(row, "float32") if single else "",
    }


def _speedup(row, precision=None):
    ratio = _ratio(row, precision)
    return "> " * ("over" in _sides(row, precision)[2]) + f"{ratio:.3g}x" if ratio else ""


def _time(record):
    if "seconds" in record:
        return _seconds(record["seconds"])
    if "over" in record:
        return f"> {_seconds(record['over'])}"
    return "".join(f"{key} ({record[key]})" for key in ("failed", "skipped") if key in record)


def _seconds(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
