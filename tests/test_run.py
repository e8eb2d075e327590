"""`raysearch run` as users start it: a process of its own, on real Ray, training for real."""

import json
import os
import re
import secrets
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from raysearch.cluster.start import loopback_variables
from raysearch.journal.store import read_journal

JOB = Path(__file__).parent / "fixtures" / "job.yaml"
BIN = Path(sys.executable).parent
MARK = "RAYSEARCH_TEST_MARK"


class Session:
    """An environment like a user's, which marks every process that descends from it."""

    def __init__(self, folder, proxy):
        self.folder, self.mark = folder, secrets.token_hex(8)
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith("RAY_") and "proxy" not in k.lower()
        }
        self.env = inherited | {MARK: self.mark, "HOME": str(folder), "RAY_TMPDIR": str(folder)}
        self.env |= {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "NO_PROXY": "127.0.0.1,localhost"}
        self.env |= {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
        # Ray renames its workers, which would otherwise overwrite the environment that /proc shows.
        self.env["SPT_NOENV"] = "1"

    def start(self, *words):
        command = [sys.executable, "-m", "raysearch.run", *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=self.env, cwd=self.folder, start_new_session=True, **pipes)

    def run(self, *words, status=0):
        process = self.start(*words)
        out, err = process.communicate(timeout=900)
        assert process.returncode == status and "Traceback" not in err, err
        return json.loads(out) if "--json" in words else out, err

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARK) == self.mark:
                    found.append(process)
        return found

    def ranks(self):
        with suppress(psutil.Error):
            return [process for process in self.processes() if "raysearch.rank" in process.cmdline()]
        return []

    def journal(self):
        path = self.folder / "raysearch-out" / "tiny" / "journal.jsonl"
        return read_journal(path) if path.exists() else []


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return answer


@contextmanager
def recording_proxy():
    """Ray's requests to cloud metadata addresses honour HTTP_PROXY, so this sees them and they go nowhere."""
    requests = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}", requests
        server.shutdown()


@pytest.fixture(scope="module")
def shared():
    # A short path, since Ray's socket names have a length limit.
    with recording_proxy() as (proxy, requests), tempfile.TemporaryDirectory(prefix="rs") as folder:
        yield Session(Path(folder).resolve(), proxy), requests


@pytest.fixture
def user(shared):
    """The tests share a work directory, so that each pays only for the probes that are still missing."""
    session, requests = shared
    try:
        yield session
        wait_until(lambda: not session.processes(), 30)
        assert requests == []
    finally:
        for process in session.processes():
            with suppress(psutil.Error):
                process.kill()


def test_the_recording_proxy_sees_a_request():
    with recording_proxy() as (proxy, requests):
        code = "import requests; requests.get('http://127.0.0.1:9/seen', timeout=5)"
        subprocess.run([sys.executable, "-c", code], env={"HTTP_PROXY": proxy}, capture_output=True)
    assert b"/seen" in requests[0]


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


def test_a_run_profiles_validates_and_is_not_repeated(user):
    result, err = user.run(JOB, "--validate", 2, "--json")
    work_dir, journal = Path(result["work_dir"]), user.journal()
    assert result == json.loads((work_dir / "result.json").read_text()) and "\x1b" not in err
    assert {m.probe.kind for m in journal} == {"operator", "collective", "training"}
    assert len({m.probe for m in journal}) == len(journal)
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


def test_with_no_validation_nothing_is_run_whole_and_plan_can_use_the_probes(user, cli):
    result, _ = user.run(JOB, "--validate", 0, "--top", 3, "--json")
    assert [candidate["measured"] for candidate in result["candidates"]] == [None] * 3
    _, planned, _ = cli("plan", JOB, "--hardware", "cpu", "--measured", result["work_dir"], "--json")
    assert planned["basis"] == result["basis"]


@pytest.mark.parametrize(
    ("fix", "kind", "devices"),
    [("dp=4", "fewer_replicas", 2), ("pp=4", "one_rank", 1)],
    ids=["replicas", "rank"],
)
def test_a_small_cluster_validates_a_crop_and_says_so(user, fix, kind, devices):
    result, _ = user.run(JOB, "--devices", 4, "--fix", fix, "--validate", 1, "--top", 1, "--json")
    (winner,) = result["candidates"]
    crop = winner["measured"]["crop"]
    assert (winner["measured"]["status"], crop["kind"], crop["devices"]) == ("ok", kind, devices)
    assert crop["predicted"]["peak_allocated_gib"] == pytest.approx(
        winner["measured"]["peak_allocated_gib"], rel=0.06
    )


def test_a_hung_trial_is_recorded_and_the_search_goes_on(user):
    hurried = user.folder / "hurried.yaml"
    hurried.write_text(JOB.read_text().replace("memory_gib: 1.5", "memory_gib: 1.4\nstall_timeout_s: 8"))
    process = user.start(hurried, "--validate", 2, "--json")

    def busy_trial_rank():
        # A trial's rank has loaded everything once it has made gloo's threads.
        with suppress(psutil.Error, OSError):
            for rank in user.ranks():
                names = [path.read_text() for path in Path(f"/proc/{rank.pid}/task").glob("*/comm")]
                if any("gloo" in name for name in names) and any(
                    "LayoutTrial" in p.cmdline()[0] for p in user.processes()
                ):
                    return rank
        return None

    wait_until(busy_trial_rank).suspend()
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    winner, *_, hung = (candidate["measured"] for candidate in json.loads(out)["candidates"])
    assert (winner["status"], hung["status"]) == ("ok", "timeout") and "no progress" in hung["cause"]
    assert "--- rank 1 ---" in Path(hung["log"]).read_text()


def test_a_job_that_cannot_fit_ends_before_any_probe(user):
    before = user.journal()
    _, err = user.run(JOB, "--memory-gib", 0.0001, status=1)
    assert "error: no layout of tiny fits 2 x 0.0001 GiB" in err and user.journal() == before


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_ray_job_submit_on_a_started_cluster(user):
    home = user.folder / "head"
    home.mkdir()
    env = user.env | loopback_variables(home) | {"RAY_AUTH_TOKEN": secrets.token_hex(16)}
    (user.folder / "raysearch.yaml").write_text(JOB.read_text() + "validate: 1\ntop: 2\n")
    dashboard = free_port()
    ports = {"port": free_port(), "dashboard-port": dashboard, "dashboard-agent-listen-port": free_port()}
    flags = [f"--{name}={port}" for name, port in (ports | {"ray-client-server-port": free_port()}).items()]
    start = [
        BIN / "ray",
        "start",
        "--head",
        "--block",
        "--num-cpus=2",
        "--object-store-memory=100000000",
        *flags,
    ]
    with subprocess.Popen(start, env=env, cwd=user.folder, stdout=subprocess.DEVNULL) as head:
        try:
            address = f"--address=http://127.0.0.1:{dashboard}"
            options = {"env": env, "cwd": user.folder, "capture_output": True, "text": True, "timeout": 900}
            wait_until(
                lambda: subprocess.run([BIN / "ray", "job", "list", address], **options).returncode == 0
            )
            submit = [BIN / "ray", "job", "submit", address, "--", "python", "-m", "raysearch.run"]
            done = subprocess.run(submit, **options)
        finally:
            head.terminate()
    assert done.returncode == 0, done.stdout + done.stderr
    for words in (
        "Using raysearch.yaml",
        "of the Ray cluster at",
        "(measured)",
        "--tensor-model-parallel-size",
    ):
        assert words in done.stdout
