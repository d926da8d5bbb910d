"""Draws a summary as one figure."""

import os
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from mmbatch.report.display.canvas import BLUE, GRAY, INK, ORANGE, canvas
from mmbatch.report.formatting import (
    Values,
    format_scale,
    headline,
    number,
    percent,
    share_changes,
    shorten,
)

_WIDTH, _ROW, _LINE = 11.0, 3.0, 0.19  # inches
_MAX_SOURCES, _MAX_LABELS, _MAX_WARNINGS = 60, 12, 4
_PERCENT = FuncFormatter(lambda share, _: f'{100 * share:.3g}%')


def draw_summary(summary: Values, path: Path, missing_chars: set[str]) -> None:
    """Save the figure at ``path``. Panels that would have nothing to show are left out."""
    sources = summary['sources']
    if len(sources) > _MAX_SOURCES:
        sources = sorted(sources, key=lambda source: -source['passes'])[:_MAX_SOURCES]
    wanted = {
        _draw_shares_over_time: len(summary['sources']) > 1 and len(share_changes(summary)) > 1,
        _draw_classes: summary['classes'],
        _draw_scales: summary['scales'],
    }
    panels = [panel for panel, shown in wanted.items() if shown]
    warnings = [one['text'] for one in summary['findings'] if one['level'] == 'warning']
    lines = [
        line
        for text in warnings[:_MAX_WARNINGS]
        for line in textwrap.wrap(f'• {text}', 165, subsequent_indent='   ', max_lines=2)
    ] + [f'• and {len(warnings) - _MAX_WARNINGS} more'] * (len(warnings) > _MAX_WARNINGS)
    top = 0.7 + len(sources) * (0.42 if len(sources) <= _MAX_LABELS else 0.22)
    heights = [0.65, top, *[_ROW] * bool(panels), *[_LINE * len(lines) + 0.1] * bool(lines)]
    with canvas(path, (_WIDTH, sum(heights)), missing_chars) as figure:
        figure.set_layout_engine('constrained', h_pad=0.09, w_pad=0.12)
        rows = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        name = shorten(os.path.basename(summary['config'] or 'The plan'), 90)
        rows[0].text(0.011, 0.85, name, va='top', size=13, weight='bold')
        rows[0].text(0.011, 0.42, ' '.join(headline(summary)), va='top')
        shares, passes = rows[1].subplots(1, 2, width_ratios=(3, 2))
        _draw_shares(shares, summary, sources)
        _draw_passes(passes, sources)
        if panels:
            (row,) = rows[2].subplots(1, len(panels), squeeze=False)
            for panel, axes in zip(panels, row, strict=True):
                panel(axes, summary)
        if lines:
            rows[-1].text(0.011, 0.95, '\n'.join(lines), va='top', c=ORANGE, linespacing=1.4)


def _draw_shares(axes: Axes, summary: Values, sources: Sequence[Values]) -> None:
    total, positions = sum(one['distinct'] for one in summary['sources']), np.arange(len(sources))
    natural = [source['distinct'] / total for source in sources]
    planned = [source['share'] for source in sources]
    before = axes.barh(positions - 0.2, natural, 0.38, color=GRAY, label='of the data')
    after = axes.barh(positions + 0.2, planned, 0.38, color=BLUE, label='of the run')
    if len(sources) <= _MAX_LABELS:
        sizes = [f'{percent(s["distinct"] / total)} ({s["distinct"]:,})' for s in sources]
        axes.bar_label(before, sizes, padding=3, size=8, color='#666666')
    axes.bar_label(after, list(map(percent, planned)), padding=3, size=8)
    axes.set_yticks(positions, [shorten(source['name'], 44) for source in sources])
    axes.set(xlim=(0, 1.25 * max(*natural, *planned)), ylim=(len(sources) - 0.5, -0.5), xticks=[])
    axes.spines['bottom'].set_visible(False)
    axes.tick_params(length=0)
    some = f' (the {len(sources)} most repeated)' if len(sources) < len(summary['sources']) else ''
    axes.set_title(f"Each source's share{some}")
    axes.legend(loc='lower right', bbox_to_anchor=(1, 1), ncols=2, borderpad=0, fontsize=8)


def _draw_passes(axes: Axes, sources: Sequence[Values]) -> None:
    passes = [source['passes'] for source in sources]
    bars = axes.barh(range(len(sources)), passes, 0.6, color=BLUE)
    axes.bar_label(bars, [f'{number(times)}×' for times in passes], padding=3, size=8)
    axes.set(xlim=(0, 1.2 * max(passes)), ylim=(len(sources) - 0.5, -0.5), xticks=[], yticks=[])
    axes.spines['bottom'].set_visible(False)
    axes.set_title('Times that its average sample is seen')


def _draw_shares_over_time(axes: Axes, summary: Values) -> None:
    stages, sources = summary['stages'], summary['sources']
    shares = np.zeros((len(sources), len(stages) + 1))
    for column, stage in enumerate(stages):
        for row in stage['sources']:
            shares[row['source'], column] = row['planned']
    edges = [stage['first_epoch'] - 1 for stage in stages] + [summary['epochs']]
    colors = colormaps['tab20'](range(1, 20, 2))
    axes.stackplot(edges, shares, step='post', colors=colors, edgecolor='white', linewidth=0.4)
    middles = shares.cumsum(0) - shares / 2
    for source, series, middle in zip(sources, shares, middles, strict=True):
        column = int(np.argmax(np.minimum(series[:-1], 0.1) * np.diff(edges)))
        if series[column] > 0.06:
            late = edges[column] > edges[-1] / 2
            anchor = (edges[column + late], middle[column])
            name = f' {shorten(source["name"], 34)} '
            axes.text(*anchor, name, va='center', ha='right' if late else 'left', size=7.5, c=INK)
    axes.set(xlim=(0, edges[-1]), ylim=(1, 0), xlabel='epochs', title='Shares over the run')
    axes.set_yticks([1, 0.5, 0], ['0%', '50%', '100%'])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _draw_classes(axes: Axes, summary: Values) -> None:
    classes = [row for row in summary['classes'] if row['size']]
    total = sum(source['size'] for source in summary['sources'])
    curves = {
        'in the data': (GRAY, [row['size'] / total for row in classes]),
        'in the run': (BLUE, [row['samples'] / summary['samples'] for row in classes]),
    }
    if len({stage['balance'] for stage in summary['stages']}) > 1:
        curves['at its end'] = INK, [row['last_stage_share'] for row in classes]
    positions, few = np.arange(len(classes)), len(classes) <= _MAX_LABELS
    for i, (label, (color, shares)) in enumerate(curves.items()):
        if few:
            width = 0.8 / len(curves)
            axes.bar(positions - 0.4 + (i + 0.5) * width, shares, width, fc=color, label=label)
        else:
            axes.plot(positions + 1, shares, c=color, label=label, lw=2.5 - 0.7 * i)
    if few:
        names = [shorten(row['name'], 16) for row in classes]
        axes.set_xticks(positions, names, rotation=30, ha='right', rotation_mode='anchor')
    else:
        axes.set(yscale='log', xlabel=f'{len(classes):,} classes, from common to rare')
        low, high = axes.get_ylim()
        axes.set_ylim(low / 1.5, high * 1.5)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
        axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(_PERCENT)
    axes.set_title("Each class's share")
    axes.legend(loc='upper right', fontsize=8)


def _draw_scales(axes: Axes, summary: Values) -> None:
    scales = summary['scales']
    positions, every = np.arange(len(scales)), -(-len(scales) * len(axes.figure.axes) // 24)
    bars = axes.bar(positions, [row['steps'] / summary['steps'] for row in scales], 0.7, color=BLUE)
    title = 'Steps at each scale'
    if every == 1 and len({row['batch_size'] for row in scales}) > 1:
        axes.bar_label(bars, [f'{row["batch_size"]:,}' for row in scales], padding=2, size=8)
        title += ', and its batch size'
    names = [format_scale(row) if row['width'] else str(row['height']) for row in scales]
    axes.set_xticks(
        positions[::every], names[::every], rotation=30, ha='right', rotation_mode='anchor'
    )
    below = ['width × height' if scales[0]['width'] else 'height']
    if summary['padding']:
        below.append(f'{percent(summary["padding"]["share"])} of pixels are padding')
    axes.set(title=title, xlabel='; '.join(below))
    axes.margins(y=0.12)
    axes.yaxis.set_major_formatter(_PERCENT)
