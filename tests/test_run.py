"""`raysearch run` as users start it: a process of its own, on real Ray, training for real."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from raysearch.journal.store import read_journal
from tests.users import JOB, Head, new_user, planted, recording_proxy, wait_until, wait_until_all_gone


@pytest.fixture(scope="module")
def shared():
    with new_user() as user:
        yield user


@pytest.fixture
def user(shared):
    """The tests share a work directory, so that each pays only for the probes that are still missing."""
    try:
        yield shared
        wait_until_all_gone(shared)
    finally:
        shared.kill_all()


def test_the_recording_proxy_sees_a_request():
    with recording_proxy() as (proxy, requests):
        code = "import requests; requests.get('http://127.0.0.1:9/seen', timeout=5)"
        subprocess.run([sys.executable, "-c", code], env={"HTTP_PROXY": proxy}, capture_output=True)
    assert b"/seen" in requests[0]


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_keeps_what_was_measured(user):
    process = user.start(JOB)
    before = len(user.journal())
    wait_until(lambda: len(user.journal()) >= before + 10)
    seen = user.journal()
    assert len(user.ranks()) == 2
    for each in user.processes():
        for connection in each.net_connections():
            assert re.fullmatch(r"(::ffff:)?127\.0\.0\.1|::1", connection.laddr.ip), (
                each.cmdline(),
                connection,
            )
    os.killpg(process.pid, signal.SIGINT)
    _, err = process.communicate(timeout=120)
    assert process.returncode == 130 and "interrupted" in err and "Traceback" not in err
    assert user.journal()[: len(seen)] == seen


@pytest.mark.slow
def test_a_killed_driver_leaves_no_process_and_keeps_what_was_measured(user):
    process, before = user.start(JOB), len(user.journal())
    wait_until(lambda: len(user.journal()) >= before + 10)
    seen = user.journal()
    process.kill()
    process.communicate(timeout=120)
    assert user.journal()[: len(seen)] == seen


@pytest.mark.slow
def test_a_full_disk_ends_the_run_and_loses_nothing(user):
    namespace = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run(["sh", "-c", '"$@" true', "-", *namespace], capture_output=True).returncode:
        pytest.skip("a small file system needs a mount namespace, which cannot be made here")
    # The journal's reserve, the quick check's files, and a few pages for the journal itself.
    script = (
        'mkdir small && mount -t tmpfs -o size=1064k small small && "$@"; s=$?; cp -r small kept; exit $s'
    )
    process = user.start(JOB, "--work-dir", "small", under=[*namespace, "sh", "-c", script, "-"])
    _, err = process.communicate(timeout=300)
    assert process.returncode == 1 and "No space left on device" in err and "Traceback" not in err, err
    kept = user.folder / "kept" / "journal.jsonl"
    assert kept.stat().st_size > 3 * 4096 and len(read_journal(kept)) == kept.read_text().count("\n")


@pytest.mark.slow
def test_a_budget_is_kept_and_still_gives_an_answer(user):
    result, _ = user.run(
        JOB, "--budget", "40s", "--devices", 2, "--seq-length", 2048, "--work-dir", "hurried", "--json"
    )
    assert result["candidates"] and any("the budget left out" in note for note in result["notes"])
    assert 0 < result["spent"]["device_hours"] < 2 * result["spent"]["wall_s"] / 3600


def test_a_run_profiles_validates_and_is_not_repeated(user):
    result, err = user.run(JOB, "--validate", 2, "--json")
    work_dir, journal = Path(result["work_dir"]), user.journal()
    assert result == json.loads((work_dir / "result.json").read_text()) and "\x1b" not in err
    assert (work_dir / "quick-check.json").exists() and result["validation_skipped"] is None
    assert {m.probe.kind for m in journal} == {"operator", "collective", "training"}
    assert len({(m.probe, m.traced_in, m.heat) for m in journal}) == len(journal)
    assert {m.probe.op for m in journal if m.traced_in == "built-in"} >= {"linear", "attention"}
    assert result["basis"]["operators"] == result["basis"]["node_links"] == "measured"
    ran = [candidate for candidate in result["candidates"] if candidate["measured"]]
    assert 1 <= len(ran) <= 2 and ran[0] == result["candidates"][0]
    for candidate in ran:
        measured, predicted = candidate["measured"], candidate["predicted"]
        assert measured["status"] == "ok" and measured["crop"] is None
        assert measured["loss"] == pytest.approx(ran[0]["measured"]["loss"], rel=1e-5)
        assert predicted["peak_allocated_gib"] == pytest.approx(measured["peak_allocated_gib"], rel=0.06)

    text, err = user.run(JOB, "--validate", 2)
    assert "0 probes to run" in err and user.journal() == journal
    assert "measured s" in text and "MFU" in text and " ".join(ran[0]["args"]) in text
    assert not list(work_dir.rglob("*.pkl"))


@pytest.mark.slow
def test_with_no_validation_nothing_is_run_whole_and_plan_can_use_the_probes(user, cli):
    (checked := user.folder / "raysearch-out" / "tiny" / "quick-check.json").unlink(missing_ok=True)
    result, _ = user.run(JOB, "--validate", 0, "--top", 3, "--no-check", "--json")
    assert checked.with_name("result.json").exists() and not checked.exists()
    assert [candidate["measured"] for candidate in result["candidates"]] == [None] * 3
    _, planned, _ = cli("plan", JOB, "--hardware", "cpu", "--measured", result["work_dir"], "--json")
    assert planned["basis"] == result["basis"]
    status, _, err = cli("plan", JOB, "--hardware", "cpu", "--work-dir", result["work_dir"])
    assert status == 2 and "holds the result of a `run`" in err
    assert result == json.loads(Path(result["work_dir"], "result.json").read_text())


@pytest.mark.parametrize(
    ("fix", "kind", "devices"),
    [("dp=4", "fewer_replicas", 2), ("pp=4", "one_rank", 1)],
    ids=["replicas", "rank"],
)
@pytest.mark.slow
def test_a_small_cluster_validates_a_crop_and_says_so(user, fix, kind, devices):
    result, _ = user.run(JOB, "--devices", 4, "--fix", fix, "--validate", 1, "--top", 1, "--json")
    (winner,) = result["candidates"]
    crop = winner["measured"]["crop"]
    assert (winner["measured"]["status"], crop["kind"], crop["devices"]) == ("ok", kind, devices)
    assert crop["predicted"]["peak_allocated_gib"] == pytest.approx(
        winner["measured"]["peak_allocated_gib"], rel=0.06
    )


@pytest.mark.slow
def test_a_trial_that_hangs_twice_is_recorded_and_the_search_goes_on(user):
    hurried = user.folder / "hurried.yaml"
    hurried.write_text(JOB.read_text().replace("memory_gib: 1.5", "memory_gib: 1.4\nstall_timeout_s: 6"))
    process, seen = user.start(hurried, "--validate", 2, "--json"), set()
    for _ in range(2):
        fresh = wait_until(lambda: [rank for rank in user.trial_ranks() if rank not in seen])
        seen.update(user.ranks())
        fresh[0].suspend()
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0 and err.count("Trying again") == 1, err
    winner, *_, hung = (candidate["measured"] for candidate in json.loads(out)["candidates"])
    assert (winner["status"], hung["status"], hung["fault"]) == ("ok", "timeout", "stall")
    assert "no progress" in hung["cause"] and "--- rank 1 ---" in Path(hung["log"]).read_text()


@pytest.mark.slow
def test_a_layout_that_drops_a_gradient_reduction_never_wins(user):
    job = planted(user, "dropped_reduction", "memory_gib: 1.3\nlayout: {pp: 2, recompute: full}")
    result, _ = user.run(job, "--fix", "dp=2", "--fix", "zero=0", "--validate", 2, "--json", status=0)
    winner, *_, dropped = result["candidates"]
    assert (dropped["layout"]["dp"], dropped["measured"]["status"], dropped["expected_step_time_s"]) == (
        2,
        "ok",
        None,
    )
    assert dropped["agreement"]["verdict"] == "diverges" and "gradient norm" in dropped["agreement"]["reason"]
    assert winner["layout"] != dropped["layout"]


@pytest.mark.slow
def test_a_slow_device_is_named_and_kept_out_of_the_fits(user):
    result, _ = user.run(planted(user, "slow_device"), "--work-dir", "slow", "--json", status=1)
    assert result["validation_skipped"]["by_fault"] and "--no-check" in result["validation_skipped"]["cause"]
    assert any(
        re.search(r"cpu:1 on node \S+ is slow .* kept out of the fits", note) for note in result["notes"]
    )
    journal = read_journal(user.folder / "slow" / "journal.jsonl")
    assert {m.probe.kind for m in journal} == {"operator"} and not any(
        c["measured"] for c in result["candidates"]
    )
    assert min(m.outcome.forward_s for m in journal if m.probe.op == "linear") < 0.02


@pytest.mark.slow
def test_a_busy_spell_blames_no_device(user):
    result, _ = user.run(planted(user, "busy_spell"), "--validate", 1, "--json")
    assert result["candidates"][0]["measured"] and not any("slow" in note for note in result["notes"])


@pytest.mark.slow
def test_a_job_that_cannot_fit_ends_before_any_probe(user):
    before = user.journal()
    _, err = user.run(JOB, "--memory-gib", 0.0001, status=1)
    assert "error: no layout of tiny fits 2 x 0.0001 GiB" in err and user.journal() == before


@pytest.mark.slow
def test_ray_job_submit_on_a_started_cluster(user):
    (user.folder / "raysearch.yaml").write_text(JOB.read_text() + "validate: 1\ntop: 2\n")
    with Head(user, "--num-cpus=2") as head:
        job = head.job("submit", "--", "python", "-m", "raysearch.run")
        log, _ = job.communicate(timeout=900)
    assert job.returncode == 0, log
    for words in (
        "Using raysearch.yaml",
        "of the Ray cluster at",
        "(measured)",
        "--tensor-model-parallel-size",
    ):
        assert words in log
