"""report.html, in a real browser."""

import html
import json
import os
import re
import shlex
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from raysearch import api
from raysearch.job.layouts import Layouts
from raysearch.report import charts
from raysearch.report.overview import ScoredSpace
from tests.models import LLAMA_8B

FIXTURES = Path(__file__).parents[1] / "fixtures"
HOSTILE = "</title><img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>{{ 7*7 }}"
# The page is loaded in a frame of a given width, and what a script finds there is printed.
HARNESS = """<iframe src="report.html" style="width:%dpx;height:800px;border:0"></iframe>
<pre id="found"></pre>
<script>onload = () => { found.textContent = JSON.stringify(((page) => { %s })(frames[0].document)) }
</script>"""


def in_browser(work_dir, script, width=1200):
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (browser := next(filter(None, map(shutil.which, names)), None)):
        assert not os.environ.get("RAYSEARCH_NEEDS_BROWSER"), "Chromium is not installed"
        pytest.skip("Chromium is not installed")
    (work_dir / "harness.html").write_text(HARNESS % (width, script))
    flags = [
        "--headless",
        "--disable-gpu",
        "--allow-file-access-from-files",
        f"--user-data-dir={work_dir}/.browser",
    ]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    # Its sandbox needs privileges that containers lack, and the page is our own.
    command = [browser, *flags, "--no-sandbox", "--dump-dom", (work_dir / "harness.html").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return json.loads(html.unescape(re.search(r'<pre id="found">(.*?)</pre>', done.stdout, re.S)[1]))


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planned")
    job = {"name": HOSTILE, "model": LLAMA_8B.model_dump(), "seq_length": 4096, "global_batch_size": 32}
    (folder / "job.yaml").write_text(json.dumps(job))
    runs = shutil.copy(FIXTURES / "runs.csv", folder)
    options = {
        "hardware": "a100",
        "devices": 8,
        "fix": {"pp": [2, 4]},
        "layout": {"tp": 8},
        "measured": [runs],
    }
    result = api.plan(folder / "job.yaml", work_dir=folder / "out", **options)
    Path(runs).unlink()
    return result, folder / "out"


@pytest.mark.parametrize("width", [1200, 360])
def test_the_page_shows_the_winner_and_users_text_as_text_at_any_width(planned, width):
    result, work_dir = planned
    script = """
        const text = (selector) => page.querySelector(selector).textContent;
        const heights = [...page.querySelectorAll("figure")].map((each) => [each.id, each.offsetHeight > 60]);
        const wider = page.documentElement.scrollWidth > page.documentElement.clientWidth;
        return [text("h1"), page.title, page.images.length,
                text("#winner"), text("#command"), heights, wider];"""
    name, title, images, winner, command, figures, scrolls_sideways = in_browser(work_dir, script, width)
    assert (name, title, images) == (HOSTILE, f"{HOSTILE}: raysearch", 0)
    best = result.candidates[0]
    assert str(best.layout) in winner and f"{result.baseline.speedup:.2f} times as fast as yours" in winner
    assert f"pp={best.layout.pp}Pipeline stages." in winner and "ep=1" not in winner
    assert shlex.split(command) == list(best.args) and not scrolls_sideways
    assert dict(figures) == dict.fromkeys(["space", "time", "memory", "schedule"], True)


def test_no_flag_is_broken_over_two_lines_and_an_unranked_layout_has_no_place(planned):
    script = """
        const heights = [...page.querySelectorAll("#command .word")].map((each) => each.offsetHeight);
        const last = [...page.querySelector("#candidates tbody").lastElementChild.cells];
        return [heights, last[0].textContent, last[1].textContent];"""
    heights, place, layout = in_browser(planned[1], script, 500)
    assert len(heights) == len(planned[0].candidates[0].args) and len(set(heights)) == 1
    assert place == "" and "(yours)" in layout


def test_a_narrow_axis_has_several_ticks():
    assert [text for _, text in charts.LogAxis(0.97e6, 1.73e6).ticks] == ["1M", "1.2M", "1.4M", "1.6M"]


def test_the_table_sorts_by_number_in_both_directions(planned):
    script = """
        const table = page.getElementById("candidates"), button = table.querySelectorAll("button")[3];
        const column = () => [...table.tBodies[0].rows].map((row) => row.cells[3].textContent);
        return [0, 1].map(() => (button.click(), column()));"""
    up, down = ([int(text.replace(",", "")) for text in cells] for cells in in_browser(planned[1], script))
    assert len(set(up)) > 5 and up == sorted(up) and down == up[::-1]


def test_the_page_refers_to_nothing_outside_itself(planned):
    page = (planned[1] / "report.html").read_text().replace("src=x", "")
    assert not re.search(r"\b(src|href)=|url\(|@import|https?:", page) and "default-src 'none'" in page


def test_report_writes_the_same_page_without_the_measured_files(planned, cli):
    page = planned[1] / "report.html"
    before = page.read_text()
    page.unlink()
    assert cli("report", planned[1], "--json")[:2] == (0, {"report": str(page)})
    assert page.read_text() == before and planned[0].basis.timed_runs


def test_the_exported_schedule_holds_every_pass_and_takes_the_predicted_time(planned):
    best = planned[0].candidates[0]
    events = json.loads((planned[1] / "schedule.json").read_text())["traceEvents"]
    spans, x = [event for event in events if event["ph"] == "X"], best.layout
    assert (
        sum(each["name"] == "forward" for each in spans) == 32 // (x.dp * x.micro_batch_size) * x.pp * x.vpp
    )
    assert max(each["ts"] + each["dur"] for each in spans) / 1e6 == pytest.approx(
        best.predicted.step_time_s, 0.01
    )
    for stage in range(x.pp):
        mine = [each for each in spans if each["tid"] == stage + 1]
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1 for a, b in pairwise(mine))


def test_a_stored_run_gets_its_measurements_and_failures_on_the_page(tmp_path):
    work_dir = shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    result = json.loads((work_dir / "result.json").read_text())
    result["candidates"][-1] |= {"measured": {"status": "oom", "fault": "out_of_memory", "cause": HOSTILE}}
    result["findings"] = [{"kind": "host_bound", "message": HOSTILE, "cost_us": 5000, "source": "here"}]
    (work_dir / "result.json").write_text(json.dumps(result))
    api.report(work_dir)
    script = """return [page.querySelectorAll("#measured svg").length,
        ...["#failed + p", "#findings"].map((each) => page.querySelector(each).textContent),
        page.images.length];"""
    runs, failed, findings, images = in_browser(work_dir, script)
    assert (
        runs
        == sum(bool(c["measured"] and c["measured"].get("step_time_s")) for c in result["candidates"])
        > 0
    )
    assert f"out of memory: {HOSTILE}" in failed and HOSTILE in findings and not images


@pytest.mark.parametrize(("price", "unit"), [([1, 2, 90], "cost"), (None, "device-hours")])
def test_days_are_plotted_against_cost_and_drawn_again_from_the_stored_result(tmp_path, price, unit):
    hardware = ["h100", "a100", {"base": "gb200", "name": HOSTILE}]
    options = {"devices": [2, 4], "precision": "fp8", "fix": {"tp": 1, "cp": 1, "pp": 1, "mbs": 1}}
    job, options["memory_gib"] = FIXTURES / "job.yaml", 80
    result = api.plan(job, hardware=hardware, tokens="2T", price=price, work_dir=tmp_path, **options)
    before = (tmp_path / "report.html").read_text()
    (tmp_path / "report.html").unlink()
    assert Path(api.report(tmp_path)).read_text() == before
    script = """
        const all = (selector) => [...page.querySelectorAll(selector)];
        const boxes = (selector) => all(selector).map((each) => each.getBBox());
        return [boxes("#days circle").map((box) => [box.x + box.width / 2, box.y + box.height / 2]),
                boxes("#days .band").map((box) => [box.x, box.x + box.width]),
                page.querySelector("#sizes").textContent, page.images.length,
                page.documentElement.scrollWidth > page.documentElement.clientWidth];"""
    points, bands, text, images, scrolls_sideways = in_browser(tmp_path, script, 360)
    sizes, (across, down) = [size for size in result.sizes if size.days], np.transpose(points)
    assert len(points) == 4 and all(low < x < high for x, (low, high) in zip(across, bands, strict=True))
    assert np.corrcoef(across, np.log([size.days for size in sizes]))[0, 1] > 0.999
    assert np.corrcoef(down, np.log([size.cost or size.days * size.devices for size in sizes]))[0, 1] < -0.999
    assert f"Days against {unit}" in text and HOSTILE in text and "a100 has no matrix products" in text
    assert not images and not scrolls_sideways


def test_a_folder_without_a_result_is_refused_and_not_made(cli, tmp_path):
    status, _, err = cli("report", tmp_path / "typo")
    assert status == 2 and "has no result.json" in err and not (tmp_path / "typo").exists()


def test_the_trade_offs_are_those_that_nothing_beats_and_100_000_layouts_stay_small(planned):
    time_s, memory = np.random.default_rng(0).uniform(1, 9, (2, 100_000))
    layouts = Layouts.of([planned[0].candidates[0].layout]).take(np.zeros(100_000, int))
    scored = ScoredSpace(layouts, time_s, memory, memory < 5)
    front = scored.best_trade_offs()
    beaten = ((time_s[:, None] > time_s[front]) & (memory[:, None] > memory[front])).any(1)
    assert set(np.flatnonzero(scored.fits & ~beaten)) == set(front) and len(front) > 3
    assert len(str(charts.scatter(scored, 1, 5))) < 300_000
