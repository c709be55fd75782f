"""The explorer's page.

Only the browser writes to the controls, and only the server to the chart. If both wrote to a control, their messages
could cross, and leave each with the other's value.
"""

from typing import Any

import numpy as np
import pandas as pd
from bokeh.document import Document
from bokeh.events import DocumentReady
from bokeh.layouts import column, row
from bokeh.models import ColumnDataSource, CustomJS, CustomJSTickFormatter, HoverTool, NoOverlap, PlainText
from bokeh.models.annotations import Title
from bokeh.models.widgets import Paragraph, RadioButtonGroup, Select, Slider
from bokeh.plotting import figure

from rnnfast.forecast.charts.explore import SHORTEST_HISTORY, Explorer, View
from rnnfast.forecast.charts.plot import FORECAST_COLOUR, HISTORY_COLOUR, TRUTH_COLOUR, local, lone
from rnnfast.forecast.errors import DataError, amount, show
from rnnfast.forecast.limits import MOST

PARTS = ["Training data", "Test data"]
FIELDS = {
    "past": ["time", "value", "lone"],
    "ahead": ["time", "forecast", "median", "low", "high", "truth", "lone", "only", "bar"],
    "tips": ["x", "y", "time", "text"],
}
REDRAW_DELAY = 30  # milliseconds. The changes of a dragged slider share one redraw, so they cannot queue up
TEMPLATE: Any = (
    """{% block preamble %}<meta name="viewport" content="width=device-width, initial-scale=1">{% endblock %}"""
)
TIP = '<b>@time</b><div style="white-space: pre">@text</div>'
# Another series keeps the position, and so the date. The training part opens where there is a history to show.
FIT_POSITION = """
const [first, cut, stop] = bounds[Number(series.value)]
const [start, last] = part.active == 1 ? [cut, stop - 1] : [first, cut - 1]
const opening = part.active == 1 ? start : Math.min(first + history.value - shortest, cut - horizon.value - 1)
const wanted = cb_obj === part ? opening : position.value
const value = Math.max(start, Math.min(wanted, last))
position.setv({start, end: Math.max(last, start + 1), value, disabled: last <= start})
"""
# Bokeh gives a slider's handle no name for a screen reader, and makes a new one when the range changes.
NAME_HANDLES = """
for (const [label, slider] of Object.entries(sliders)) {
    const root = Bokeh.index.find_one(slider).shadow_el
    const name = () => root.querySelector("[role=slider]")?.setAttribute("aria-label", label)
    name()
    new MutationObserver(name).observe(root, {childList: true, subtree: true})
}
"""


class Page:
    """One visitor's controls and chart. Names appear only where Bokeh shows text as text."""

    def __init__(self, explorer: Explorer) -> None:
        self.explorer, self.names, self.waiting = explorer, list(explorer.panel.tracks), False
        settings, places = explorer.fitted.layout.settings, explorer.positions(self.names[0], test=True)
        longest = max(SHORTEST_HISTORY + 1, min(2 * settings.history, max(explorer.panel.lengths)))
        options: Any = [(str(place), str(name)) for place, name in enumerate(self.names)]
        self.series = Select(title="Series", value="0", options=options, name="series", sizing_mode="stretch_width")
        self.part = RadioButtonGroup(labels=PARTS, active=1, name="part", sizing_mode="stretch_width")
        self.position = _slider("Position", places.start, max(places.stop - 1, places.start + 1), places.start)
        self.position.update(title=None, show_value=False, disabled=len(places) < 2)
        self.date = Paragraph(name="date", margin=(5, 5, -10, 5))  # the slider's label
        self.history = _slider("History length", SHORTEST_HISTORY, longest, min(settings.history, longest))
        self.horizon = _slider("Horizon", 1, min(4 * explorer.horizon, MOST["horizon"]), explorer.horizon)
        self.samples = _slider("Samples", 1, 200, 20)
        self.samples.disabled = not settings.dropout  # without it, every pass is the same
        self.level = _slider("Band (%)", 50, 99, 80)
        self.title, self.caption = Title(name="title"), Paragraph(name="caption", disable_math=True)
        self.past, self.ahead, self.tips = (ColumnDataSource(name=name) for name in FIELDS)

    def fill(self, document: Document) -> None:
        def changed(attr: str, old: Any, new: Any) -> None:
            if not self.waiting:
                self.waiting = True
                document.add_timeout_callback(self._redraw, REDRAW_DELAY)

        sliders = self.position, self.history, self.horizon, self.samples, self.level
        labels = {slider.title or "Position": slider for slider in sliders}
        document.js_on_event(DocumentReady, CustomJS(args={"sliders": labels}, code=NAME_HANDLES))
        parts = [(self.explorer.positions(name, False), self.explorer.positions(name, True)) for name in self.names]
        shared = {name: getattr(self, name) for name in ("series", "part", "position", "history", "horizon")}
        bounds = [[training.start, test.start, test.stop] for training, test in parts]
        fit = CustomJS(args=shared | {"bounds": bounds, "shortest": SHORTEST_HISTORY}, code=FIT_POSITION)
        for control, field in (self.series, "value"), (self.part, "active"):
            control.js_on_change(field, fit)
            control.on_change(field, changed)
        for slider in sliders:
            slider.on_change("value", changed)
        self._redraw()

        # Where both do not fit side by side, the controls go below the chart.
        controls = column(self.series, self.part, self.date, *sliders, spacing=8, styles={"flex": "1 1 250px"})
        room: Any = {"flex": "20 1 440px", "min-width": "0", "height": "clamp(360px, min(100vh - 24px, 115vw), 900px)"}
        chart = column(self._chart(), self.caption, styles=room)
        styles = {"flex-wrap": "wrap-reverse", "align-items": "flex-end", "padding": "12px", "box-sizing": "border-box"}
        document.title, document.template = "rnnfast explore", TEMPLATE
        document.add_root(row(controls, chart, sizing_mode="stretch_width", spacing=16, styles=styles))

    def _chart(self) -> figure:
        times = self.explorer.panel.tracks[self.names[0]].times
        dated = isinstance(times, pd.DatetimeIndex)
        when = "Step" if not dated else "Date" if self.explorer.panel.spacing.unit in ("day", "month") else "Time"
        zone = getattr(times, "tz", None)
        options: Any = {"x_axis_type": "datetime" if dated else "linear", "tools": "pan,box_zoom,wheel_zoom,reset,save"}
        options |= {"x_axis_label": f"{when} ({zone})" if zone else when, "y_axis_label": "Value", "title": self.title}
        chart = figure(name="chart", sizing_mode="stretch_both", **options)
        chart.toolbar.logo = None  # it links to a web site
        chart.xaxis.major_label_policy = NoOverlap(min_distance=12)
        chart.yaxis.formatter = _ticks(grouped=True)
        if not dated:
            chart.xaxis.formatter = _ticks(grouped=False)

        ahead: Any = {"source": self.ahead, "color": FORECAST_COLOUR}
        for source, field, label, colour in (
            (self.past, "value", "history", HISTORY_COLOUR),
            (self.ahead, "truth", "truth", TRUTH_COLOUR),
        ):
            real: Any = {"source": source, "color": colour, "legend_label": label}
            chart.line("time", field, line_width=1.5, **real)
            chart.scatter("time", "lone", size=5, **real)
        chart.line("time", "forecast", line_width=2.5, legend_label="forecast", **ahead)
        chart.line("time", "median", line_dash="dashed", legend_label="median", **ahead)
        chart.scatter("time", "only", size=7, **ahead)  # one step that is joined to nothing has no line and no area
        chart.segment("time", "low", "time", "high", line_width=8, alpha="bar", **ahead)
        chart.varea("time", "low", "high", alpha=0.18, legend_label="band", level="underlay", **ahead)
        anchors = chart.line("x", "y", source=self.tips, alpha=0)
        chart.add_tools(HoverTool(renderers=[anchors], tooltips=TIP, mode="vline", line_policy="nearest"))
        legend = chart.legend[0]
        legend.update(orientation="horizontal", spacing=6, padding=0, margin=4, border_line_color=None)
        legend.update(glyph_width=14, label_standoff=3, label_text_font_size="11px")
        chart.add_layout(legend, "above")
        # After a pan or a zoom, Bokeh no longer fits the axes to new data.
        self.tips.js_on_change("data", CustomJS(args={"chart": chart}, code="chart.reset.emit()"))
        return chart

    def _redraw(self) -> None:
        self.waiting = False
        name, test = self.names[int(self.series.value)], self.part.active == 1
        self.title.text = PlainText(text=f"{name}, {PARTS[test].lower()}")
        self.date.text = "Position"
        try:
            if not (places := self.explorer.positions(name, test)):
                raise DataError(f"it has too few values for a forecast of {PARTS[test].lower()}")
            position, track = int(np.clip(self.position.value, places[0], places[-1])), self.explorer.panel.tracks[name]
            self.date.text = f"Position: {show(track.times[position - track.start])}"
            history, horizon, samples = (int(slider.value) for slider in (self.history, self.horizon, self.samples))
            self._draw(self.explorer.view(name, position, history, horizon, samples, float(self.level.value)))
        except DataError as error:
            self.caption.text = f"{name}: no forecast, since {error}"
            for source in self.past, self.ahead, self.tips:
                source.data = {field: [] for field in FIELDS[str(source.name)]}

    def _draw(self, view: View) -> None:
        history, truth, steps = view.history.to_numpy(), view.truth.to_numpy(), len(view.forecast)
        ahead = {
            str(field): np.r_[np.full(len(truth) - steps, np.nan), view.forecast[field]] for field in view.forecast
        }
        if len(truth) == steps + 1:  # without a gap, the fan opens from the last value, if the file has it
            for curve in ahead.values():
                curve[0] = truth[0]
        only = lone(ahead["forecast"])
        ahead |= {"truth": truth, "lone": lone(truth), "only": only, "bar": 0.18 * ~np.isnan(only)}
        self.past.data = {"time": local(view.history.index), "value": history, "lone": lone(history)}
        self.ahead.data = {"time": local(view.truth.index), **ahead}

        real = pd.concat([view.history, view.truth.iloc[1:]])
        texts = [f"value {amount(value)}" if pd.notna(value) else "no value in the file" for value in real]
        for at, one in enumerate(view.forecast.to_dict("records"), start=-steps):
            band = f"{self.level.value:g}% band {amount(one['low'])} to {amount(one['high'])}"
            texts[at] += f"\nforecast {amount(one['forecast'])}, median {amount(one['median'])}\n{band}"
        heights = pd.Series(np.r_[real.iloc[:-steps], view.forecast["forecast"]]).ffill().bfill().to_numpy()
        self.tips.data = {"x": local(real.index), "y": heights, "time": list(map(show, real.index)), "text": texts}
        self.caption.text = view.caption


def _slider(title: str, start: float, end: float, value: float) -> Slider:
    name = title.split()[0].lower()
    return Slider(title=title, start=start, end=end, value=value, name=name, sizing_mode="stretch_width")


def _ticks(*, grouped: bool) -> CustomJSTickFormatter:
    options = {"maximumSignificantDigits": 12, "useGrouping": grouped}
    return CustomJSTickFormatter(args={"options": options}, code='return tick.toLocaleString("en-US", options)')
