"""`ray job submit` on experiments/autoscaling.yaml: Ray's real autoscaler, its dashboard, and real ranks."""

import json
import re
from pathlib import Path

import psutil
import pytest
import yaml

from tests.users import JOB, Head, free_port, new_user, wait_until

pytestmark = pytest.mark.slow

CLUSTER_FILE = Path(__file__).parents[1] / "experiments" / "autoscaling.yaml"


@pytest.fixture(scope="module")
def head():
    with new_user() as user:
        config, port = yaml.safe_load(CLUSTER_FILE.read_text()), free_port()
        config["provider"]["gcs_address"] = f"127.0.0.1:{port}"
        (user.folder / "cluster.yaml").write_text(yaml.safe_dump(config))
        (user.folder / "project").mkdir()
        (user.folder / "project" / "raysearch.yaml").write_text(
            JOB.read_text() + "validate: 1\ntop: 2\nnode_timeout_s: 40\n"
        )
        flags = ("--num-cpus=0", f"--autoscaling-config={user.folder / 'cluster.yaml'}")
        variables = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        variables["RAY_metrics_report_interval_ms"] = "1000"
        with Head(user, *flags, port=port, **variables) as started:
            yield started


def submit(head, name, *words):
    return head.job(
        "submit",
        f"--submission-id={name}",
        "--working-dir=project",
        "--",
        "python",
        "-m",
        "raysearch.run",
        *words,
    )


def workers(head):
    return [node for node in head.listed("nodes", "ALIVE") if not node["is_head_node"]]


def task_bar(head, name):
    """What the job's page draws: the part of its tasks that has finished, and the names of those that run."""
    job_id = head.get(f"/api/jobs/{name}").json()["job_id"]
    query = f"limit=10000&filter_keys=job_id&filter_predicates=%3D&filter_values={job_id}"
    tasks = head.get(f"/api/v0/tasks?{query}").json()["data"]["result"]["result"]
    finished = sum(task["state"] == "FINISHED" for task in tasks)
    return finished / len(tasks), [task["name"] for task in tasks if task["state"] == "RUNNING"]


def logged_fraction(head, name):
    log = head.get(f"/api/jobs/{name}/logs").json()["logs"]
    return int(re.findall(r"^(\d+)%, ", log, re.MULTILINE)[-1]) / 100


def wait_for_an_empty_cluster(head):
    wait_until(lambda: not workers(head), 120)
    assert not head.user.ranks() and not head.listed("placement_groups", "CREATED")
    assert "Gate" not in {actor["class_name"] for actor in head.listed("actors", "ALIVE")}


def test_the_dashboard_wants_the_token(head):
    assert head.get("/api/jobs/", token=False).status_code == 401


def test_what_can_never_be_met_is_reported_and_adds_no_node(head):
    job = submit(head, "impossible", "--hardware", "ascend-910b")
    log, _ = job.communicate(timeout=300)
    assert job.returncode and "the cluster has no NPU to measure on, and can add none" in log
    assert len(head.listed("nodes")) == 1


def test_probes_grow_the_cluster_and_ray_job_stop_frees_it(head):
    job = submit(head, "stopped")
    wait_until(lambda: len(head.user.journal()) >= 10 and len(head.user.ranks()) == 2)
    assert len(workers(head)) == 2
    names = [row["name"] for what in ("actors", "placement_groups") for row in head.listed(what)]
    assert any(name.startswith("raysearch profiling, ranks 0-0 of 1") for name in names)
    assert any(name.startswith("raysearch profiling on 1 node(s) of 1 CPU") for name in names)
    page = f"http://127.0.0.1:{head.metrics_port}/metrics"
    wait_until(
        lambda: re.search(r'ray_raysearch_probes_done\{.*name="tiny".*\} [1-9]', head.get(page).text), 60
    )
    seen = head.user.journal()
    head.job("stop", "stopped").communicate(timeout=120)
    job.communicate(timeout=120)
    wait_for_an_empty_cluster(head)
    assert head.user.journal()[: len(seen)] == seen


def test_the_job_resumes_outlives_a_node_and_leaves_its_results(head):
    user, job = head.user, submit(head, "resumed")
    rank = wait_until(user.trial_ranks, 600)[0]
    rank.suspend()
    names = [row["name"] for what in ("actors", "placement_groups") for row in head.listed(what)]

    def bar_is_true():
        fraction, running = task_bar(head, "resumed")
        names_the_layout = any(name.startswith("searching: ") and "mbs=" in name for name in running)
        return names_the_layout and abs(fraction - logged_fraction(head, "resumed")) < 0.03

    wait_until(bar_is_true, 60)
    next(parent for parent in rank.parents() if parent.name() == "raylet").kill()
    page, exported = f"http://127.0.0.1:{head.metrics_port}/metrics", set()

    def ended():
        exported.update(re.findall(r"^ray_raysearch_(\w+)\{", head.get(page).text, re.MULTILINE))
        return job.poll() is not None

    wait_until(ended, 600)
    log, _ = job.communicate()
    assert job.returncode == 0 and "Trying again" in log and "Traceback" not in log, log
    work_dir = user.folder / "raysearch-out" / "tiny"
    assert f"Results go to {work_dir}" in log and "--tensor-model-parallel-size" in log
    measured = json.loads((work_dir / "result.json").read_text())["candidates"][0]["measured"]
    # The autoscaler replaces the dead node only if it happens to look while nothing asks for one.
    # Then the trial runs whole. Otherwise the wait ends, and the trial goes on with one node fewer.
    assert measured and measured["status"] == "ok", log
    cropped_to = measured["crop"] and measured["crop"]["devices"]
    assert cropped_to == (1 if "has brought up 1" in log else None), log
    settled = [m.probe for m in user.journal() if m.settled and not m.traced_in]
    assert len(set(settled)) == len(settled) and any(getattr(probe, "nodes", 1) == 2 for probe in settled)
    assert "node_lost" in {getattr(m.outcome, "fault", None) for m in user.journal()}
    assert any(name.startswith("raysearch validation on 2 node(s)") for name in names)
    assert {"probes_done", "probes_pending", "failures_total", "progress", "time_left_seconds"} <= exported
    assert logged_fraction(head, "resumed") == 1 and task_bar(head, "resumed")[0] > 0.99
    assert not psutil.pid_exists(rank.pid) or rank.status() == "zombie"
    wait_for_an_empty_cluster(head)
