"""The figure of a sweep over a number."""

from matplotlib.axes import Axes

from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.report.arm_figures import margins, means
from prefixbench.report.case import Case
from prefixbench.report.content import Report
from prefixbench.report.glossary import SETTINGS, circumstances, short_key
from prefixbench.report.measure import Measure
from prefixbench.report.phrases import capitalised, listed
from prefixbench.report.style import HEADROOM, Drawing, first_of, legend, looks, looks_by_name, panels, short

LEAST_VALUES = 3  # bars show fewer better
MOST_PANEL_ROWS = 4
MOST_TICKS = 10
Curves = dict[str, list[ArmSummary]]  # by the name in the legend


def sweep(report: Report) -> Drawing | None:
    """Draws against the swept number that has most values. Each setting of the other keys gets a row of panels."""
    swept = [(case, key, values) for case in report.cases for key, values in _numbers(case).items()]
    if not swept:
        return None
    case, key, values = max(swept, key=lambda found: len(found[2]))
    measures = [measure for measure in case.shown_measures if any(measure.mean(arm) for arm in case.finished)]
    if len(values) < LEAST_VALUES or not measures:
        return None
    one_strategy = len({arm.label for arm in case.arms}) == 1
    rows = _panel_rows(case, key, one_strategy)
    shown = list(rows.items())[:MOST_PANEL_ROWS]
    curve_looks = looks_by_name(name for curves in rows.values() for name in curves)
    arm_looks = looks(report.rows)
    title = f"{capitalised(case.measure.value)} against {short_key(key)}"
    if len(report.cases) > 1:
        title += f", in the case {case.name}"
    title += first_of(len(shown), len(rows), "settings")
    figure, grid = panels(title, len(shown) * len(measures), len(measures), 2.6)
    cells = [(name, curves, measure) for name, curves in shown for measure in measures]
    for axes, (panel_name, curves, measure) in zip(grid, cells, strict=True):
        for name, arms in curves.items():
            look = curve_looks[name] if one_strategy else arm_looks[arms[0].arm]
            places = [arm.point[key] for arm in arms]
            axes.errorbar(places, means(arms, measure), margins(arms, measure), ms=4, lw=1.3, elinewidth=0.6, **look)
        _mark_values(axes, values)
        x_label = capitalised(SETTINGS[key]) if key in SETTINGS else short_key(key)
        y_label = measure.axis_label.replace(" per ", "\nper ")
        axes.set(title=short(panel_name), xlabel=x_label, ylabel=y_label, ylim=(0, HEADROOM * axes.dataLim.ymax))
    legend(figure)
    return Drawing(figure, _description(shown[0][1], key, case.measure))


def _numbers(case: Case) -> dict[str, list[float]]:
    """Gives the values, in order, of each key that was swept over numbers."""
    found: dict[str, set[float]] = {}
    for arm in case.finished:
        for key, value in arm.point.items():
            if type(value) in (int, float):
                found.setdefault(key, set()).add(value)
    return {key: sorted(values) for key, values in found.items()}


def _panel_rows(case: Case, key: str, one_strategy: bool) -> dict[str, Curves]:
    arms = [arm for arm in case.finished if type(arm.point.get(key)) in (int, float)]
    rows: dict[str, Curves] = {}
    for arm in sorted(arms, key=lambda arm: arm.point[key]):
        rest = circumstances({other: value for other, value in case.varied_settings(arm).items() if other != key})
        panel, curve = ("", rest or arm.label) if one_strategy else (rest, arm.label)
        rows.setdefault(panel, {}).setdefault(curve, []).append(arm)
    return rows


def _mark_values(axes: Axes, values: list[float]) -> None:
    if values[0] >= 0 and values[-1] > 10 * values[1]:
        axes.set_xscale("symlog", linthresh=values[0] or values[1])
    ticks = values[:: 1 + len(values) // MOST_TICKS]
    axes.set_xticks(ticks, [f"{value:g}" for value in ticks])
    axes.minorticks_off()


def _description(curves: Curves, key: str, measure: Measure) -> str:
    spans = []
    for name, arms in curves.items():
        first, last = (f"{measure.amount(arm)} at {arm.point[key]:g}" for arm in (arms[0], arms[-1]))
        spans.append(f"{name} goes from {first} to {last}")
    return f"Lines: {listed(spans, 8)}."
