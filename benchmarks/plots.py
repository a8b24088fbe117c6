"""Plots of benchmark results."""

from collections.abc import Callable
from pathlib import Path
from statistics import mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import Json
from omlx_lite.cli.bench.report import format_switch

COLORS = ["#0072b2", "#d55e00", "#009e73", "#999999"]
LINE_STYLES = ["o-", "s-", "^-", "x:"]
AXIS_LABELS = {"prefilled_tokens": "prefilled tokens", "ttft_ms": "TTFT, ms"}


def _create_figure(num_rows: int, num_columns: int, height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure((10, height), dpi=110, layout="constrained")
    subplots = list(figure.subplots(num_rows, num_columns, squeeze=False).flat)
    for axes in subplots:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_prop_cycle(color=COLORS)
    return figure, subplots


def _save_figure(figure: Figure, title: str, path: Path) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(title)
    figure.savefig(path)


def _group_rows(rows: list[Json], key: Callable[[Json], str]) -> dict[str, list[Json]]:
    return {name: [row for row in rows if key(row) == name] for name in map(key, rows)}


def _format_setting(row: Json) -> str:
    flags = ("preserve_thinking", "cache_reasoning_output")
    return ", ".join(f"{flag} {format_switch(row[flag])}" for flag in flags)


def plot_by_request(rows: list[Json], title: str, path: Path) -> None:
    """Plot one column of subplots per workload, with one line per setting."""
    figure, subplots = _create_figure(2, 2, 6)
    workloads = _group_rows(rows, lambda row: row["workload"])
    for column, (workload, requests) in enumerate(workloads.items()):
        follow_ups = [row for row in requests if row["request"] > 1]
        settings = _group_rows(follow_ups, _format_setting)
        for axes, field in zip(subplots[column::2], AXIS_LABELS, strict=True):
            for (setting, series), style in zip(settings.items(), LINE_STYLES, strict=True):
                request_numbers = [row["request"] for row in series]
                axes.plot(request_numbers, [row[field] for row in series], style, label=setting)
            axes.set(ylabel=AXIS_LABELS[field], ylim=0)
            axes.xaxis.get_major_locator().set_params(integer=True)
        subplots[column].set_title(workload)
        subplots[column + 2].set_xlabel("request")
    _save_figure(figure, title, path)


def plot_by_scenario(rows: list[Json], servers: list[str], title: str, path: Path) -> None:
    """Plot one subplot per template, with one group of bars per scenario."""
    templates = _group_rows(rows, lambda row: row["template"])
    figure, subplots = _create_figure(1, len(templates), 4.6)
    for axes, (template, scenarios) in zip(subplots, templates.items(), strict=True):
        stride = len(servers) + 1
        positions = [[i * stride + j for j in range(len(servers))] for i in range(len(scenarios))]
        for server, y_values in zip(servers, zip(*positions, strict=True), strict=True):
            axes.barh(y_values, [row[server] for row in scenarios], height=1, label=server)
        axes.set_yticks([*map(mean, positions)], [row["scenario"] for row in scenarios])
        axes.set(title=template, xlabel="TTFT of follow-up requests, ms")
        axes.invert_yaxis()
    _save_figure(figure, title, path)
