"""The pages in Chromium."""

import html
import json
import os
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.report_picture import QUIET_FLAGS, find_chromium
from fullcount import Predictor, generate_statistics
from fullcount.data.manifest import write_manifest
from fullcount.engine import Ledger
from fullcount.report import write_run_report, write_statistics_report
from fullcount.server import docs_page, openapi
from fullcount.server.examples import examples_of
from fullcount.server.limits import Costs, Limits
from fullcount.server.reloading import Served
from tests.evaluation.support import changing_shop, outcome, shoppers
from tests.features.support import configure

MARKUP = "</script><b class=injected>&amp;<!--"
LONG = "Exchanged_for_another_size_" * 6
# Text that is broken into lines of under ten letters, or sticks out of the page.
SQUEEZED = """() => {
  const found = [], range = new Range(), texts = document.createTreeWalker(document.body, 4);
  for (let text; (text = texts.nextNode()); ) {
    range.selectNode(text);
    const lines = new Set([...range.getClientRects()].map((box) => box.top)).size;
    if (lines > 2 + text.length / 10) found.push(text.data);
  }
  const { scrollWidth, clientWidth } = document.documentElement;
  return scrollWidth > clientWidth ? [...found, `${scrollWidth} px wide`] : found;
}"""
# By how much each chart sticks out of a page that has just narrowed, before any is drawn again.
OVERHANGS = """() => {
  const main = document.querySelector("main"), width = (box) => box.getBoundingClientRect().width;
  main.style.width = "300px";
  const charts = [...document.querySelectorAll(".curve svg")];
  const overhangs = charts.map((chart) => width(chart) - width(chart.parentElement));
  main.style.width = "";
  return overhangs;
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := find_chromium()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET_FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a file. Anything that the page logs, throws or requests fails the test."""
    events, pages = [], []

    def visit(path, **options):
        page = browser.new_page(offline=True, **options)
        pages.append(page)
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", events.append)
        page.on("request", lambda sent: sent.url == path.as_uri() or events.append(sent.url))
        page.goto(path.as_uri())
        return page

    yield visit
    for page in pages:
        page.close()
    assert events == []


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A summary and a lineage with markup wherever a user's text can be."""
    folder, random = tmp_path_factory.mktemp("run"), np.random.default_rng(0)
    for split, rows in (("train", 200), ("eval", 100)):
        columns = {
            MARKUP: random.choice([f"value {MARKUP}", "plain", ""], rows),
            "shifted": random.normal(3 * (split == "eval"), 1, rows),
            "constant": np.ones(rows, int),
            "extreme": random.choice([-1.7e308, 1.7e308, np.inf, np.nan], rows),
            "empty": pa.nulls(rows, pa.float64()),
            "lists": [[1] * (row % 3) for row in range(rows)],
            "latitude": np.linspace(40.7501, 40.7541, rows),
            "__proto__": random.integers(0, 3, rows),
        }
        pq.write_table(pa.table(columns), folder / "rows.parquet")
        (folder / f"Split-{split}").mkdir()
        statistics = generate_statistics(folder / "rows.parquet").SerializeToString()
        (folder / f"Split-{split}" / "FeatureStats.pb").write_bytes(statistics)
    details = {
        "learning_curve": {"logloss": [0.6, 0.5, 0.45]},
        "importances": {MARKUP: 0.75, "7": 0.25},
        "models": [{"params": {"max_depth": 4}, "rounds": 30, "weight": 1.0, "seeds": 2}],
        "held_out": {"how": "latest", "folds": 1, "rows": 20, "metric": "logloss", "loss": 0.5},
        "trials": [
            {"params": {"max_depth": depth}, "rounds": 5, "loss": 0.5, "pruned": depth == 2}
            for depth in (2, 4)
        ],
        "default_loss": 0.55,
        "effects": [
            {
                **dict.fromkeys(["column", "feature", "class"], MARKUP),
                "groups": [{"value": MARKUP, "rows": 9, "effect": -1}, {"rows": 1, "effect": 2}],
            }
        ],
    }
    write_manifest(folder / "model", Ledger(), details)
    done = {"state": "complete", "seconds": 2.0, "cached": False, "reason": MARKUP}
    kept = {"rows_in": 300, "rows_out": 300, "rows_dropped": {}}
    lost = {"rows_in": 300, "rows_out": 270, "rows_dropped": {"missing_label": 30}}
    fed = {**done, "upstream": ["ExampleGen"]}
    summary = {
        "run_id": "first",
        "pipeline": MARKUP,
        "status": "complete",
        "started": "2024-01-02T03:04:05+00:00",
        "seconds": 6.0,
        "metrics": {"auc": 0.8125},
        "findings": [{"kind": "skew", "split": "eval", "feature": MARKUP, "description": MARKUP}],
        "components": {
            "ExampleGen": {**done, **kept, "upstream": [], "artifacts": {"examples": "unread"}},
            "StatisticsGen": {**fed, **kept, "artifacts": {"statistics": str(folder)}},
            "Trainer": {**fed, **lost, "artifacts": {"model": str(folder / "model")}},
        },
    }
    lineage = {
        "inputs": [{"path": MARKUP, "digest": "0a1b", **kept}],
        "code": [{"path": MARKUP, "digest": "2c3d"}],
        "settings": {"Trainer": {"label": MARKUP}},
        "versions": {"tfx": "1"},
    }
    return summary, lineage


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
def test_a_run_shows_in_full_with_markup_as_text(visit, run, tmp_path, width, scheme):
    write_run_report(*run, tmp_path / "run.html")
    page = visit(
        tmp_path / "run.html", viewport={"width": width, "height": 800}, color_scheme=scheme
    )
    page.evaluate("document.querySelectorAll('details').forEach(box => box.open = true)")
    expect(page.locator(".feature .tables")).to_have_count(8)
    assert page.title() == MARKUP
    for place in ("h1", ".steps", "#findings", ".gains", "#lineage details", ".feature h3"):
        expect(page.locator(place).first).to_contain_text(MARKUP)
    expect(page.locator(".feature .chart").first).to_contain_text(f"value {MARKUP}")
    expect(page.locator(".injected")).to_have_count(0)
    expect(page.locator(".tile .value")).to_have_text(["300", "30", "6.0 s"])
    expect(page.locator(".metrics tbody")).to_contain_text("AUC0.8125")
    expect(page.locator(".tile").nth(1)).to_contain_text("30 without a label")
    latitude, extreme = (
        page.locator(".feature", has_text=name).locator("tbody tr").first.locator("td")
        for name in ("latitude", "extreme")
    )
    assert latitude.all_inner_texts()[4::2] == ["40.7501", "40.7541"]
    assert extreme.all_inner_texts()[2:4] == ["undefined", "undefined"]
    expect(page.locator(".step").last).to_contain_text("30 missing_label")
    expect(page.locator(".steps tbody tr").last).to_contain_text("150")
    expect(page.locator(".flow path.rows")).to_have_count(2)
    expect(page.locator("#training")).to_contain_text("0.45 after round 3")
    expect(page.locator(".gains .share")).to_have_text(["75%", "25%"])
    expect(page.locator(".effect .ranked .name")).to_have_text([MARKUP, "others"])
    expect(page.locator(".chosen")).to_contain_text("the latest 20 training rows: logloss 0.5")
    expect(page.locator(".trials tbody tr")).to_contain_text(["pruned", "0.5"])
    assert page.evaluate(SQUEEZED) == []
    expect(page.locator(".curve svg")).to_have_count(1)
    assert page.evaluate(OVERHANGS) == [0]
    page.get_by_label("Order").select_option("Most different between splits")
    expect(page.locator(".feature h3 .name").first).to_have_text("shifted")


def test_a_failed_run_shows_its_error_and_the_step(visit, run, tmp_path):
    failed = {"state": "failed", "seconds": 1.0, "cached": False, "upstream": []}
    for components in ({}, {"ExampleGen": failed}):
        changes = {"status": "failed", "error": MARKUP, "metrics": {}, "findings": []}
        write_run_report({**run[0], **changes, "components": components}, {}, tmp_path / "a.html")
        page = visit(tmp_path / "a.html")
        expect(page.get_by_role("alert")).to_have_text(MARKUP)
        opening = "The run failed" + " at ExampleGen" * len(components) + ". It has no model."
        expect(page.locator("header + .ending")).to_contain_text(opening)
        expect(page.locator(".step.failed")).to_have_count(len(components))
        expect(page.locator("#findings")).to_contain_text("not validated")


def test_a_thousand_columns_are_drawn_as_needed_and_can_be_searched(visit, tmp_path):
    pq.write_table(pa.table({"c0": range(20), "Été": [None] * 19 + ["x"]}), tmp_path / "a.parquet")
    statistics = generate_statistics(tmp_path / "a.parquet")
    features = statistics.datasets[0].features
    for number in range(1, 999):
        features.append(features[0])
        features[-1].path.step[0] = f"c{number}"
    write_statistics_report(statistics, Ledger(), ["wide"], tmp_path / "a.html")
    page = visit(tmp_path / "a.html")
    names = page.locator(".feature h3 .name")
    expect(page.get_by_role("status")).to_contain_text("1,000 features")
    drawn = names.count()
    assert 0 < drawn < 100
    page.locator("footer").scroll_into_view_if_needed()
    expect(names).not_to_have_count(drawn)
    page.get_by_label("Order").select_option("Most missing")
    expect(names.first).to_have_text("Été")
    expect(names.first).to_be_in_viewport()
    page.get_by_label("Search features").fill("c99")
    expect(names).to_have_text(["c99", *(f"c99{digit}" for digit in range(9))])
    page.get_by_label("Search features").fill(" ete ")
    expect(names).to_have_text(["Été"])


def test_the_verdict_the_plots_and_the_worst_slices(visit, tmp_path, capfd):
    def run(data):
        data = data.rename(columns={"town": MARKUP}).replace({MARKUP: {"Riga": MARKUP}})
        data["y"] = data["y"].map({0: "no", 1: f"yes {MARKUP}"})
        gate = {"logloss": {"max_increase": 0.1, "each_slice": True, "min_rows": 10}}
        evaluation = {"slices": [MARKUP, "price"], "gate": gate}
        splits = {"train": 2, "eval": 1, "test": 1}
        config = configure(tmp_path, data, evaluation=evaluation, splits=splits)
        summary = outcome(capfd, "run", config, "--json")[1]
        return summary, visit(Path(summary["report"]), viewport={"width": 380, "height": 800})

    first, page = run(shoppers(3000))
    expect(page.locator(".answer .verdict")).to_contain_text("accepted this model. No check")
    expect(page.locator(".lead")).to_have_text(f"Predicts whether y is yes {MARKUP}.")
    expect(page.locator("#thresholds polyline")).to_have_count(2)
    expect(page.locator(".roc polyline")).to_have_count(2)
    worst = max(first["evaluation"]["slices"], key=lambda s: s["intervals"].get("logloss", [0])[0])
    assert (
        page.locator(".slices tbody td").first.inner_text() == f"price {worst['slice']['price']:g}"
    )
    second, page = run(shoppers(3000).head(200))
    judged = second["evaluation"]
    assert judged["failures"]
    verdict = page.locator("header + .verdict")
    expect(verdict).to_contain_text(f"The baseline is the model of run {first['run_id']}.")
    expect(verdict).to_contain_text("The gate rejected this model.")
    expect(verdict.locator("li").first).to_have_text(judged["failures"][0]["description"])
    expect(page.locator(".slices .badge")).to_have_count(len(judged["failures"]))
    cells = page.locator(".metrics tbody tr").first.locator("td").all_inner_texts()
    shown = [result["metrics"]["auc"] for result in (judged, judged["baseline"], judged["test"])]
    assert [float(cells[at]) for at in (1, 4, 6)] == pytest.approx(shown, abs=1e-4)
    for plot in (".roc", ".calibration"):
        expect(page.locator(f"{plot} polyline")).to_have_count(3)
    page.locator(".slices .more").click()
    expect(page.locator(".slices tbody tr")).to_have_count(len(judged["slices"]))
    expect(page.locator(".confusion")).to_contain_text(MARKUP)
    expect(page.locator(".injected")).to_have_count(0)
    assert page.evaluate(SQUEEZED) == []


def test_five_classes_with_long_names_fit_and_their_slices_sort(visit, tmp_path, capfd):
    data = shoppers(3000, classes=5).replace({"town": {"Riga": LONG}})
    data["y"] = data["y"].map(dict(enumerate(["Returned in a month", LONG, *"abc"])))
    gate = {"accuracy": {"min": 0, "each_slice": True}}
    config = configure(tmp_path, data, evaluation={"slices": [["town", "visits"]], "gate": gate})
    summary = outcome(capfd, "run", config, "--json")[1]
    judged, page = summary["evaluation"], visit(Path(summary["report"]))
    expect(page.locator(".lead")).to_contain_text("Predicts y, as one of 5 classes")
    recalls = np.diag(judged["confusion"]) / np.sum(judged["confusion"], axis=1)
    expect(page.locator(".weak")).to_contain_text(f"class {judged['classes'][recalls.argmin()]},")

    def column(at):
        cells = page.locator(f".slices td:nth-child({at})").all_inner_texts()
        return pytest.approx([float(cell) for cell in cells], abs=1e-3)

    accuracy, recall = (
        sorted(s["metrics"][key] for s in judged["slices"]) for key in ("accuracy", "recall")
    )
    for expected in (accuracy, accuracy[::-1]):
        page.locator(".slices").get_by_role("button", name="Accuracy").click()
        assert column(2) == expected[:10]
    page.get_by_label("Metric").select_option("recall")
    page.locator(".slices").get_by_role("button", name="Recall").click()
    assert column(2) == recall[:10]

    predictor = Predictor(summary["components"]["Trainer"]["artifacts"]["model"])
    served, limits = Served(LONG, "1", predictor, Costs(predictor)), Limits(10**6, 10, 10, 10**6)
    examples = examples_of(served, limits, lambda path: b"{}")
    described = openapi.document(served, limits, True, examples)
    (tmp_path / "docs.html").write_text(docs_page.page(described, examples, "/"), "utf-8")
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(SQUEEZED) == []
    phone = visit(tmp_path / "docs.html", viewport={"width": 390, "height": 800}, is_mobile=True)
    assert (phone.evaluate("innerWidth"), phone.evaluate(SQUEEZED)) == (390, [])


def with_figures(run, folder, **figures):
    """The page of a run without an evaluation, whose Trainer reported these."""
    write_run_report(*run, folder / "run.html")
    text = (folder / "run.html").read_text()
    data = json.loads(stored := re.search(r'id="data">(.*?)</script>', text)[1])
    data["model"] |= {"label": "y", "train_rows_used": 200, "eval_rows": 100, **figures}
    (folder / "run.html").write_text(text.replace(stored, json.dumps(data).replace("<", "\\u003c")))
    return folder / "run.html"


def test_a_decision_and_its_thresholds_show_in_a_notebooks_frame(visit, run, tmp_path):
    keys = "threshold", "flagged", "precision", "recall", "lift"
    rows = [(0.90002, 0.1, 0.8, 0.4, 4), (0.90001, 0.2, 0.6, 0.6, 3), (0.01, 1, 0.2, 1, 1)]
    report = with_figures(
        run,
        tmp_path,
        classes=["no", "yes"],
        positive="yes",
        thresholds=[dict(zip(keys, row, strict=True)) for row in rows],
        decision={"threshold": 0.3, "rule": {"costs": {"false_positive": 1, "false_negative": 4}}},
        metrics={"logloss": 0.4, "cost": 0.3, "precision": 0.4, "recall": 0.8},
        constant={"logloss": 0.5, "cost": 0.6},
    )
    source = html.escape(report.read_text())
    report.write_text(f'<meta charset=utf-8><iframe sandbox="allow-scripts" srcdoc="{source}">')
    frame = visit(report).frames[1]
    for fact in ("20% less error", "50% less cost", "top 10% of rows by its score hold 40%"):
        expect(frame.locator(".better")).to_contain_text(fact)
    cells = frame.locator(".thresholds td").all_inner_texts()
    assert cells[::5] == ["0.90002", "0.90001", "in use0.3", "0.01"]
    assert cells[11:15] == ["40%", "40%", "80%", "2×"]  # noqa: RUF001
    links = frame.locator("nav a").all_inner_texts()
    assert links[:2] + links[-2:] == ["Summary", "Thresholds", "Pipeline", "Lineage"]
    frame.get_by_role("link", name="Pipeline").click()
    expect(frame.locator("#pipeline h2")).to_be_in_viewport()
    assert frame.url == "about:srcdoc"


def test_a_quantile_and_a_range_lead_with_their_own_figures(visit, run, tmp_path):
    metrics = {"rmse": 9, "quantile_loss": 3, "coverage": 0.78, "width": 12}
    figures = {"metrics": metrics, "constant": {"rmse": 8, "quantile_loss": 4}}
    page = visit(with_figures(run, tmp_path, quantile=0.9, interval=0.8, **figures))
    expect(page.locator(".lead")).to_contain_text("y stays under in 90% of rows")
    expect(page.locator(".figure")).to_have_text("25% less error")
    expect(page.locator(".better")).to_contain_text("80% range holds the true value in 78%")
    expect(page.locator("#thresholds")).to_have_count(0)


def test_the_pages_of_evaluate_and_backtest_draw_their_charts(visit, tmp_path, capfd):
    rows = changing_shop(range(8)).rename(columns={"spent": "y", "price": MARKUP})
    by_time = {"examples": {"split_by_time": "day"}, "splits": {"train": "rest", "eval": "1d"}}
    config, to = configure(tmp_path, rows, **by_time), tmp_path / "page.html"
    summary = outcome(capfd, "run", config, "--json")[1]
    answer = visit(Path(summary["report"])).locator(".answer")
    expect(answer).to_contain_text("Predicts the value of y.")
    expect(answer).to_contain_text("rows from 2024-03-01 to 2024-03-07. It was tested on")
    expect(answer).to_contain_text("later rows on 2024-03-08.")
    rows.assign(**{MARKUP: 9}).to_csv(tmp_path / "new.csv", index=False)
    assert outcome(capfd, "evaluate", config, tmp_path / "new.csv", "--to", to)[0] == 0
    expect((page := visit(to)).locator("#days circle")).to_have_count(3 * 8)
    assert set(page.evaluate(OVERHANGS)) == {0}
    expect(page.locator("#drift tbody tr").nth(1)).to_contain_text(f"{MARKUP}drifted")
    assert outcome(capfd, "backtest", config, "--periods=2", "--to", to)[0] == 0
    expect(visit(to).locator("#ageing circle")).to_have_count(2)
