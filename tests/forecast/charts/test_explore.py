import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from rnnfast.cli import main
from rnnfast.forecast.charts.explore import Explorer
from tests.forecast.samples import small, waves

NAMES = ("a", "<img src=x onerror=document.title='run'> $$x$$")
DATA = waves(150, NAMES)
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.mark.parametrize("joint", [False, True])
def test_a_view_is_the_forecast_from_its_position(joint):
    model = small(joint=joint).fit(DATA[:120], max_steps=3)
    explorer = Explorer(model.fitted, model.fitted.lay_out(DATA), None)
    assert (explorer.positions("a", test=False), explorer.positions("a", test=True)) == (range(1, 119), range(119, 150))
    view = explorer.view("a", 147, model.settings.history, horizon=3, samples=4)
    expected = model.predict(DATA[:148] if joint else DATA["a"][:148], horizon=3, samples=4)[:3]
    np.testing.assert_allclose([*view.forecast.mean, *view.forecast.std], expected[["forecast", "forecast-std"]].T)
    np.testing.assert_array_equal(view.truth, [*DATA["a"][148:], np.nan])
    assert np.isfinite(explorer.view("a", 1, 500, horizon=3, samples=1).forecast.std).all()


def test_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "bokeh", None)
    assert main(["explore", "data.csv"]) == 1
    assert '".[explore]"' in capsys.readouterr().err


@pytest.fixture
def address(tmp_path):
    DATA.to_csv(tmp_path / "data.csv")
    flags = "--horizon 6 --history 24 --max-steps 20 --seed 0 --quiet --no-browser"
    command = [sys.executable, "-m", "rnnfast", "explore", tmp_path / "data.csv", *flags.split()]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"BOKEH_RESOURCES": "cdn"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as server:
        try:
            yield server.stdout.readline().split()[1]
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
        finally:
            server.kill()


@pytest.mark.skipif(not CHROMIUM or sys.platform == "win32", reason="needs Chromium on the PATH")
def test_the_page_redraws_as_its_controls_move(address):
    from playwright.sync_api import sync_playwright

    assert address.startswith("http://127.0.0.1:")
    with sync_playwright() as playwright:
        page, requested, errors = playwright.chromium.launch(executable_path=CHROMIUM).new_page(), [], []
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requested.append(request.url))
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())
        page.goto(address)
        page.get_by_text("a: 6 steps after 2021-06-28").wait_for()

        def curve(source, field):
            return f"Array.from(Bokeh.documents[0].get_model_by_name('{source}').data.{field})"

        def nudge(slider, source, field):
            """Presses the right arrow on a slider, and returns a curve before and after."""
            before = page.evaluate(curve(source, field))
            page.get_by_role("slider").nth(slider).press("ArrowRight")
            page.wait_for_function(f"before => String(before) != String({curve(source, field)})", arg=before)
            return before, page.evaluate(curve(source, field))

        before, after = nudge(0, "ahead", "truth")
        np.testing.assert_allclose([before, after], [DATA["a"][119:126], DATA["a"][120:127]])
        assert list(map(len, nudge(1, "past", "value"))) == [24, 25]
        assert list(map(len, nudge(2, "ahead", "forecast"))) == [7, 8]
        mean = np.array(nudge(3, "ahead", "forecast")[1])
        narrow, wide = nudge(4, "ahead", "high")
        np.testing.assert_allclose(wide - mean, 2.1 / 2 * (narrow - mean))

        for part, date in [("Training", "2021-03-25"), ("Test", "2021-06-28")] * 3:  # the position's range jumps
            page.get_by_role("button", name=f"{part} data").click()
            page.get_by_text(f"a: 7 steps after {date}").wait_for()
        page.get_by_role("combobox").select_option(label=NAMES[1])
        page.get_by_text(f"{NAMES[1]}: 7 steps").wait_for()
        assert (page.title(), page.locator("img").count(), errors) == ("rnnfast explore", 0, [])
        assert all(url.startswith((address, "data:", "blob:")) for url in requested)
