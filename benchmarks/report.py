"""Turning figures, by label and then by broker, into a table and a chart."""

import statistics

NAMES = {"kubemq": "KubeMQ", "redis": "Redis", "rabbitmq": "RabbitMQ"}
COLOURS = {"kubemq": "#1f6fb2", "redis": "#9aa3ab", "rabbitmq": "#c9ced3"}
HEADLINES = [
    "Publish to start, median, ms",
    "Draining 4,000, /s",
    "Draining with 4 workers, /s",
    "24 consumers, 50 ms tasks, prefetch 4, 5 ms each way, /s",
]


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def cell(runs):
    if not runs:
        return "–"
    low, middle, high = map(number, (min(runs), statistics.median(runs), max(runs)))
    return middle if low == high else f"{middle} ({low}–{high})"


def ratio(ours, theirs):
    if not (ours and theirs and statistics.median(theirs)):
        return "–"
    return f"{statistics.median(ours) / statistics.median(theirs):.2f}"


def table(figures):
    peers = ["redis", "rabbitmq"]
    rows = [["Measure", *NAMES.values(), *(f"÷ {NAMES[peer]}" for peer in peers)], ["---"] * 6]
    for label, runs in figures.items():
        ratios = [ratio(runs.get("kubemq"), runs.get(peer)) for peer in peers]
        rows.append([label, *(cell(runs.get(broker)) for broker in NAMES), *ratios])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(figures, path):
    """Draw the headline figures, or else the first four."""
    from matplotlib.figure import Figure

    labels = [label for label in HEADLINES if label in figures] or list(figures)[:4]
    figure = Figure(figsize=(7, 1.35 * len(labels)), layout="constrained")
    for axes, label in zip(figure.subplots(len(labels), squeeze=False).flat, labels, strict=True):
        for broker, runs in figures[label].items():
            middle = statistics.median(runs)
            spread = [[middle - min(runs)], [max(runs) - middle]]
            bar = axes.barh(NAMES[broker], middle, xerr=spread, color=COLOURS[broker])
            axes.bar_label(bar, [number(middle)], padding=4)
        better = "more" if label.endswith("/s") else "less"
        axes.set_title(f"{label} ({better} is better)", loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.xaxis.set_visible(False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
