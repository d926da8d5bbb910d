"""Draws the timed rows of the benchmarks' page."""

import re
from itertools import cycle
from pathlib import Path

from matplotlib.figure import Figure

_TIMES = re.compile(r'^\|.*?\|.*?\| ([\d,.]+) \| ([\d,.]+) \| [\d,.]+× \| [\d.]+×', re.MULTILINE)


def plot_ratios(page: str, path: Path) -> None:
    figure = Figure((11, 4.8), layout='constrained')
    axes = figure.subplots()
    sections = re.split(r'^## (.*)\n', page, flags=re.MULTILINE)[1:]
    markers = cycle('osD^v<>PX*xd')
    for title, text in zip(sections[::2], sections[1::2], strict=True):
        rows = [[float(ms.replace(',', '')) for ms in row] for row in _TIMES.findall(text)]
        if rows:
            ratios = [peer / ours for peer, ours in rows]
            axes.scatter([peer for peer, _ in rows], ratios, 28, marker=next(markers), label=title)
    axes.axhline(1, color='black', linewidth=0.8, label='As fast as the peer')
    axes.axhline(2, color='grey', linestyle='--', linewidth=0.8, label='Twice as fast')
    axes.set(xscale='log', yscale='log', xlabel="The peer's time, ms")
    axes.set_ylabel("The peer's time / mmbatch's, on one thread")
    axes.xaxis.set_major_formatter('{x:,g}')
    axes.yaxis.set_major_formatter('{x:,g}×')
    figure.legend(frameon=False, loc='outside right upper')
    figure.savefig(path, dpi=100)
