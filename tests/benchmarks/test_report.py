import re
import shutil

import pytest
from matplotlib.image import imread

from benchmarks import report
from benchmarks.harness import results, tables
from benchmarks.harness.results import OURS, Entry, Environment, Label, Results, Row
from rnnfast.compare import TOLERANCES

CPU = Environment("cpu", "Test CPU", 2, {"torch": "2.13.0"}, "2020-01-01")
GPU = CPU._replace(device="cuda", hardware="Test GPU")


def row(case, speedup, handed_over=False):
    entries = {OURS: Entry(2.0, 0.01, ran="a | b", handed_over=handed_over), "torch": Entry(2.0 * speedup, 0.01)}
    return Row(Label("float32", "GRU", "training", case), entries)


ROWS = [row("fast", 16), row("slow", 0.5, handed_over=True), row("even", 1)]
FAILED = Row(Label("float32", "GRU", "training", "broken"), {}, "crashed")


@pytest.fixture
def docs(tmp_path):
    shutil.copy(report.DOCS / "benchmarks.md", tmp_path)
    return tmp_path


def test_the_summary_has_the_geometric_mean_and_the_worst_row():
    assert tables.summary(ROWS).splitlines()[2] == "| GRU | float32 | torch | **2.00x** | 0.50x at slow † |"


def test_failed_rows_are_admitted():
    assert "(1 of 4 rows failed)" in tables.summary([*ROWS, FAILED])
    assert "| broken |  |  |  | FAILED: crashed |" in tables.details([*ROWS, FAILED])


def test_a_disturbed_row_is_pointed_out():
    disturbed = ROWS[0]._replace(entries=ROWS[0].entries | {"torch": Entry(3.0, 0.5)})
    assert ["UNSTEADY" in tables.line(row) for row in (ROWS[0], disturbed)] == [False, True]


def test_a_new_peer_gets_its_columns():
    wider = ROWS[0]._replace(entries=ROWS[0].entries | {"other": Entry(3.0, 0.01)})
    header, _, first, second = tables.details([wider, ROWS[2]]).splitlines()
    assert "| other, ms | vs other |" in header
    assert "| 3.00 | **1.50x** |" in first
    assert header.count("|") == first.count("|") == second.count("|")


def test_results_survive_saving_and_replace_the_same_machine(tmp_path):
    run = Results("layers", CPU, [*ROWS, FAILED])
    Results("layers", CPU, ROWS[:1]).save(tmp_path)
    run.save(tmp_path)
    assert results.load(tmp_path) == [run]


def test_the_page_says_whether_gpu_speed_is_measured(docs):
    page, heights = docs / "benchmarks.md", []
    for environment in (CPU, GPU):
        Results("layers", environment, [*ROWS, FAILED]).save(docs)
        report.write(docs, docs)
        assert ("GPU speed is unmeasured" in page.read_text("utf-8")) == (environment is CPU)
        heights.append(imread(docs / "speed.png").shape[0])
    assert heights[1] > heights[0]
    assert page.read_text("utf-8").count("### Layers on Test CPU, 2 threads") == 1
    assert "## Method" in page.read_text("utf-8")


def test_the_page_is_made_of_whichever_results_exist(docs):
    report.write(docs, docs)
    assert "CPU speed is unmeasured" in (docs / "benchmarks.md").read_text("utf-8")
    alone = Row(ROWS[0].label, {OURS: ROWS[0].entries[OURS]}, unable={"torch": "RuntimeError"})
    for suite, rows in {"tune": ROWS, "odd": ROWS, "layers": [alone]}.items():
        Results(suite, CPU, rows).save(docs)
    report.write(docs, docs)
    page = (docs / "benchmarks.md").read_text("utf-8")
    assert re.findall("### (.*) on Test CPU", page) == ["Layers", "Odd shapes", "tune"]
    assert "even" not in page.partition(report.BEGIN)[2].partition(report.END)[0]


def test_the_rows_are_printed_on_demand(tmp_path, capsys):
    Results("layers", CPU, ROWS[:1]).save(tmp_path)
    Results("odd", CPU, ROWS[1:]).save(tmp_path)
    report.main(["--results", str(tmp_path), "--rows", "odd"])
    assert re.findall(r"^\| GRU \| (\w+)", capsys.readouterr().out, re.MULTILINE) == ["slow", "even"]
    with pytest.raises(SystemExit):
        report.main(["--results", str(tmp_path), "--rows", "keras"])
    assert "no results for a suite named 'keras'" in capsys.readouterr().err


def test_a_page_without_markers_is_left_alone(tmp_path):
    (tmp_path / "benchmarks.md").write_text("prose")
    with pytest.raises(ValueError, match="needs the lines"):
        report.write(tmp_path, tmp_path)
    assert (tmp_path / "benchmarks.md").read_text() == "prose"


def test_the_committed_page_shows_the_committed_results():
    page = (report.DOCS / "benchmarks.md").read_text("utf-8")
    assert f"{report.BEGIN}\n\n{report.render(results.load(results.FOLDER))}\n\n{report.END}" in page


def test_the_page_gives_the_limits_that_are_enforced():
    (line,) = re.findall(r"^\| As a share.*", (report.DOCS / "benchmarks.md").read_text("utf-8"), re.MULTILINE)
    assert [float(limit) for limit in line.split("|")[2:-1]] == list(dict.fromkeys(TOLERANCES.values()))
