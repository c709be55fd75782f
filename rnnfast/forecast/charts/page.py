"""The explorer's page and its server. Bokeh's scripts are served from the installed package, on loopback only."""

import asyncio
import socket
import webbrowser
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from bokeh.document import Document
from bokeh.layouts import column, row
from bokeh.models import ColumnDataSource, HoverTool
from bokeh.models.widgets import Paragraph, RadioButtonGroup, Select, Slider
from bokeh.plotting import figure
from bokeh.server.server import BaseServer
from bokeh.server.tornado import BokehTornado
from bokeh.settings import settings as bokeh_settings
from tornado.httpserver import HTTPServer
from tornado.ioloop import IOLoop

from rnnfast.forecast.charts.explore import SHORTEST_HISTORY, Explorer, View
from rnnfast.forecast.charts.plot import FORECAST_COLOUR, HISTORY_COLOUR, TRUTH_COLOUR, local
from rnnfast.forecast.errors import DataError, show
from rnnfast.forecast.limits import MOST

LOOPBACK = "127.0.0.1"
REDRAW_DELAY = 30  # milliseconds. The changes of a dragged slider share one redraw, so they cannot queue up


def listen(port: int) -> socket.socket:
    listener = socket.create_server((LOOPBACK, port))
    listener.setblocking(False)
    return listener


def serve(explorer: Explorer, listener: socket.socket, *, browse: bool) -> None:
    """Until Ctrl-C."""
    port = listener.getsockname()[1]

    async def run() -> None:
        bokeh_settings.resources.set_value("server")  # whatever BOKEH_RESOURCES says
        # The data travels only over the websocket, which refuses pages of any other origin.
        origins = [f"{LOOPBACK}:{port}", f"localhost:{port}"]
        app = BokehTornado({"/": lambda document: Page(explorer).fill(document)}, extra_websocket_origins=origins)
        server = HTTPServer(app)
        server.add_socket(listener)
        BaseServer(IOLoop.current(), app, server).start()
        print(f"Serving http://{origins[0]}/ until Ctrl-C", flush=True)
        if browse:
            await asyncio.to_thread(webbrowser.open, f"http://{origins[0]}/")
        await asyncio.Event().wait()

    with suppress(KeyboardInterrupt):
        asyncio.run(run())


class Page:
    """One visitor's controls and chart. Names appear only in `Select` and `Paragraph`, which show text as text."""

    def __init__(self, explorer: Explorer) -> None:
        self.explorer, self.names, self.waiting = explorer, list(explorer.panel.tracks), False
        settings = explorer.fitted.layout.settings
        options: Any = [(str(place), str(name)) for place, name in enumerate(self.names)]
        self.series = Select(title="Series", value="0", options=options, name="series", sizing_mode="stretch_width")
        self.part = RadioButtonGroup(labels=["Training data", "Test data"], active=1, name="part")
        self.position = _slider("Position", 0, 1, 0)
        self.history = _slider("History length", SHORTEST_HISTORY, 2 * settings.history, settings.history)
        self.horizon = _slider("Horizon", 1, min(4 * explorer.horizon, MOST["horizon"]), explorer.horizon)
        self.samples = _slider("Samples", 1, 200, 20)
        self.width = _slider("Band width (standard deviations)", 0, 4, 2, step=0.1)
        self.caption = Paragraph(name="caption", disable_math=True, sizing_mode="stretch_width")
        self.past, self.ahead = ColumnDataSource(name="past"), ColumnDataSource(name="ahead")

    def fill(self, document: Document) -> None:
        def changed(attr: str, old: Any, new: Any) -> None:
            if not self.waiting:
                self.waiting = True
                document.add_timeout_callback(self._redraw, REDRAW_DELAY)

        self._place()
        self._redraw()
        sliders = self.position, self.history, self.horizon, self.samples, self.width
        self.series.on_change("value", lambda attr, old, new: self._place(keep=True), changed)
        self.part.on_change("active", lambda attr, old, new: self._place(), changed)
        for slider in sliders:
            slider.on_change("value", changed)
        controls = column(self.series, self.part, *sliders, width=270, spacing=10)
        chart = column(self._chart(), self.caption, sizing_mode="stretch_both")
        document.title = "rnnfast explore"
        document.add_root(row(controls, chart, sizing_mode="stretch_both", spacing=16, styles={"padding": "16px"}))

    def _chart(self) -> figure:
        dated = isinstance(self.explorer.panel.tracks[self.names[0]].times, pd.DatetimeIndex)
        options: Any = {"x_axis_type": "datetime" if dated else "linear", "tools": "pan,box_zoom,wheel_zoom,reset,save"}
        chart = figure(sizing_mode="stretch_both", min_height=320, **options)
        chart.toolbar.logo = None  # it links to a web site
        past: Any = {"source": self.past}
        ahead: Any = {"source": self.ahead}
        chart.varea("time", "low", "high", **ahead, color=FORECAST_COLOUR, alpha=0.18, legend_label="band")
        chart.line("time", "value", **past, color=HISTORY_COLOUR, line_width=1.5, legend_label="history")
        chart.line("time", "truth", **ahead, color=TRUTH_COLOUR, line_width=1.5, legend_label="truth")
        line = chart.line("time", "forecast", **ahead, color=FORECAST_COLOUR, line_width=2.5, legend_label="forecast")
        tips: Any = [(name, f"@{name}") for name in ("forecast", "truth", "low", "high")]
        chart.add_tools(HoverTool(renderers=[line], tooltips=tips, mode="vline"))
        legend = chart.legend[0]
        legend.update(orientation="horizontal", spacing=16, border_line_color=None)
        chart.add_layout(legend, "above")
        return chart

    def _positions(self) -> range:
        return self.explorer.positions(self.names[int(self.series.value)], test=self.part.active == 1)

    def _place(self, keep: bool = False) -> None:
        """Fits the position to the chosen series and part. It starts where there is a whole history to show."""
        if places := self._positions():
            wanted = self.position.value if keep else self.history.value - 1
            value = min(max(wanted, places[0]), places[-1])
            # The browser gets each change alone. It would clamp a value outside the range, and send that back.
            self.position.update(start=min(self.position.start, value), end=max(self.position.end, value))
            self.position.value = value
            self.position.update(start=places[0], end=max(places[-1], places[0] + 1))

    def _redraw(self) -> None:
        self.waiting = False
        name, places = self.names[int(self.series.value)], self._positions()
        try:
            if not places:
                raise DataError("it has no data in this part")
            position = int(min(self.position.value, places[-1]))
            sizes = (int(slider.value) for slider in (self.history, self.horizon, self.samples))
            self._draw(self.explorer.view(name, position, *sizes))
        except DataError as error:
            self.caption.text = f"{name}: {error}"
            for source in self.past, self.ahead:
                source.data = {str(field): [] for field in source.data}

    def _draw(self, view: View) -> None:
        forecast, track = view.forecast, self.explorer.panel.tracks[view.forecast.name]
        times, last = local(track.times[view.history]), track.filled[view.history][-1]
        mean, half = forecast.mean[0], self.width.value * forecast.std[0]
        curves = {"forecast": mean, "truth": view.truth, "low": mean - half, "high": mean + half}
        self.past.data = {"time": times, "value": track.values[view.history]}
        self.ahead.data = {"time": np.r_[times[-1:], local(forecast.times[forecast.targets[0]])]} | {
            field: np.r_[last, curve] for field, curve in curves.items()
        }
        text = f"{forecast.name}: {len(mean)} steps after {show(track.times[view.history][-1])}."
        if (known := ~np.isnan(view.truth)).any():
            misses = np.abs(view.truth - mean)[known]
            text += f" Mean absolute error {misses.mean():.4g}; the band holds {(misses <= half[known]).mean():.0%}."
        self.caption.text = text


def _slider(title: str, start: float, end: float, value: float, step: float = 1) -> Slider:
    name = title.split()[0].lower()
    return Slider(title=title, start=start, end=end, value=value, step=step, name=name, sizing_mode="stretch_width")
