"""The chart of docs/performance.md."""

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(medians, path):
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    shown = [name for name in medians if "connections" not in name and "gevent" not in name]
    for axes, name in zip(figure.subplots(3, 2, sharey=True).flat, shown, strict=False):
        values = dict(reversed(medians[name].items()))
        colours = ["#1f6feb" if each == "userlock" else "#afb8c1" for each in values]
        bars = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(bars, [rounded(value) for value in values.values()], padding=3)
        better = "more" if "holds a second" in name or "in use" in name else "less"
        axes.set_title(f"{name} ({better} is better)", loc="left", fontsize=9)
        axes.set(xticks=[], xlim=(0, max(values.values()) * 1.2))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "userlock"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def rounded(value):
    return f"{float(f'{value:.3g}'):,g}"
