import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.forecast.samples import small, waves

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM or sys.platform == "win32", reason="needs Chromium on the PATH")

HOSTILE = "<img src=x onerror=document.title='run'> $$x$$"
DATA = waves(150, ("a", "late", HOSTILE)) * [1, 10**5, 1]
DATA.iloc[:40, 1] = np.nan
DATA.iloc[[122, 124], 0] = np.nan  # 2021-07-01 and 2021-07-03
POSITION, HISTORY, HORIZON, SAMPLES, BAND = range(5)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """The model has seen the rows up to 2021-06-28, and skips two steps."""
    folder = tmp_path_factory.mktemp("explore")
    DATA.to_csv(folder / "data.csv")
    small(history=24, gap=2).fit(DATA[:120], max_steps=5).save(folder / "m")
    flags = "data.csv --model m --horizon 6 --quiet --no-browser"
    with subprocess.Popen(
        [sys.executable, "-m", "rnnfast", "explore", *flags.split()],
        cwd=folder,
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


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, address):
    assert address.startswith("http://127.0.0.1:")
    page, requested, errors = browser.new_page(), [], []
    page.set_default_timeout(90_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requested.append(request.url))
    page.route(lambda url: not url.startswith(address), lambda route: route.abort())
    page.goto(address)
    page.get_by_text("a: 6 steps after 2021-06-28").wait_for()
    yield page
    page.close()
    assert not errors
    assert all(url.startswith((address, "data:", "blob:")) for url in requested)


def model(name):
    return f"Bokeh.documents[0].get_model_by_name('{name}')"


def curve(page, source, field):
    return page.evaluate(f"Array.from({model(source)}.data.{field})")


def nudge(page, slider, times=1):
    for _ in range(times):
        page.get_by_role("slider").nth(slider).press("ArrowRight")


def choose(page, name):
    page.get_by_role("combobox").select_option(label=name)


def test_it_redraws_as_each_slider_moves(page):
    def moved(slider, source, field):
        before = curve(page, source, field)
        nudge(page, slider)
        page.wait_for_function(f"before => String(before) != String({model(source)}.data.{field})", arg=before)
        return np.array(before), np.array(curve(page, source, field))

    np.testing.assert_allclose(moved(POSITION, "ahead", "truth"), [DATA["a"][119:128], DATA["a"][120:129]])
    assert list(map(len, moved(HISTORY, "past", "value"))) == [24, 25]
    assert list(map(len, moved(HORIZON, "ahead", "forecast"))) == [9, 10]
    moved(SAMPLES, "ahead", "forecast")
    narrow, wide = moved(BAND, "ahead", "high")
    assert (wide > narrow)[3:].all()


def test_another_series_is_in_view_after_a_pan(page):
    page.mouse.move(700, 300)
    page.mouse.down()
    page.mouse.move(760, 340, steps=4)
    page.mouse.up()
    choose(page, "late")
    page.wait_for_function(f"{model('chart')}.y_range.start < 2e7 && {model('chart')}.y_range.end > 2e7")


def test_quick_changes_end_in_the_window_that_the_controls_show(page):
    """Each change is made before the server has answered the one before."""
    page.evaluate(f"{model('samples')}.value = 200; {model('horizon')}.value = 24")
    page.get_by_role("button", name="Training data").click()
    choose(page, "late")
    page.get_by_role("button", name="Test data").click()
    nudge(page, POSITION, 3)
    page.get_by_text("late: 24 steps after 2021-07-01").wait_for()
    nudge(page, POSITION)
    page.get_by_text("late: 24 steps after 2021-07-02").wait_for()
    page.get_by_role("button", name="Training data").click()
    page.get_by_text("late: 24 steps after 2021-05-03").wait_for()


def test_only_the_files_own_values_are_drawn(page):
    nudge(page, POSITION, 3)
    page.get_by_text("a: 6 steps after 2021-07-01").wait_for()
    np.testing.assert_allclose(curve(page, "ahead", "truth"), DATA["a"][122:131])
    np.testing.assert_allclose(curve(page, "ahead", "lone"), [np.nan, DATA["a"].iloc[123], *[np.nan] * 7])
    assert list(np.isnan(curve(page, "ahead", "forecast"))) == [True] * 3 + [False] * 6


def test_another_series_keeps_the_date(page):
    nudge(page, POSITION, 2)
    choose(page, "late")
    page.get_by_text("late: 6 steps after 2021-06-30").wait_for()
    page.get_by_text("Position: 2021-06-30").wait_for()
    assert f"value {DATA['late'].iloc[121]:,.0f}" in curve(page, "tips", "text")


def test_it_fits_a_phone_has_labels_and_shows_names_as_text(page):
    page.set_viewport_size({"width": 400, "height": 800})
    choose(page, HOSTILE)
    page.get_by_text(f"{HOSTILE}: 6 steps").wait_for()
    page.wait_for_function(f"{model('chart')}.outer_width <= 400 && {model('chart')}.inner_width > 250")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert [page.get_by_role("slider", name=name).count() for name in ("Position", "Horizon", "Band")] == [1] * 3
    assert (page.title(), page.locator("img").count()) == ("rnnfast explore", 0)
