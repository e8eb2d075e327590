"""Any command on a gang of real actors: its variables, its files, and every way in which it can end."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from raysearch.cluster.command import NODES_PYTHON, Command
from raysearch.cluster.gang import Gang
from raysearch.cluster.placement import reserve
from raysearch.cluster.pool import find_pool
from raysearch.cluster.rank_code import warm_ranks
from tests.users import wait_until

PRELUDE = """
import os, subprocess, sys, time
rank, scratch = int(os.environ["RANK"]), os.environ["RAYSEARCH_SCRATCH"]
pipe = os.fdopen(int(os.environ["RAYSEARCH_EVENTS_FD"]), "w")
def say(*words): print(*words, file=pipe, flush=True)
def stray(): return subprocess.Popen(["sleep", "600"], start_new_session=True).pid
"""


def execute(gang, command, stall_s):
    *_, ended = gang.follow(command, stall_s)
    return ended


def python(code, **more):
    return Command((NODES_PYTHON, "-c", PRELUDE + code), **more)


def gone(pids, seconds=0):
    deadline = time.monotonic() + seconds
    while any(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in pids):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


@pytest.fixture(scope="module")
def gang(two_nodes):
    pool = find_pool(None, 120)
    with reserve(pool, "test") as group:
        opened = Gang(pool, group, [0, 1], "test", warm_ranks())
        yield opened
        opened.close()


def test_ranks_fill_one_node_after_another_and_their_files_come_back(gang):
    code = """
say(*map(os.getenv, ("LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "MINE", "CUDA_VISIBLE_DEVICES")))
say(scratch, stray())
open(f"out/{rank}.txt", "w").write(open("in/a.txt").read() * rank)
print("printed", rank)
"""
    variables = {"MINE": "kept", "WORLD_SIZE": "1", "CUDA_VISIBLE_DEVICES": "7"}
    ended = execute(gang, python(code, variables=variables, files={"in/a.txt": "ab"}), 120)
    assert ended.failure is None and len({host.node_id for host in gang.hosts}) == 2
    assert [rank.lines[0] for rank in ended.ranks] == [f"{r % 2} {r // 2} 4 kept " for r in range(4)]
    assert [(rank.status, rank.output) for rank in ended.ranks] == [(0, f"printed {r}\n") for r in range(4)]
    assert ended.files == {f"{r}.txt": b"ab" * r for r in range(4)}
    folders, strays = zip(*(rank.lines[1].split() for rank in ended.ranks), strict=True)
    assert gone(list(map(int, strays))) and not any(Path(folder).exists() for folder in folders)


@pytest.mark.parametrize(
    ("code", "fault", "cause"),
    [
        ("rank == 3 and sys.exit('it broke')", "other", "rank 3: the process exited with 1: it broke"),
        ("rank == 1 and os.kill(os.getpid(), 9)", "killed", "rank 1: the process was killed by signal 9"),
        ("rank == 2 and os.abort()", "other", "rank 2: the process was killed by signal 6"),
        ("", "stall", "no progress for 5 s"),
    ],
)
def test_one_rank_failing_or_all_falling_silent_ends_them_all(gang, code, fault, cause):
    ended = execute(gang, python(f"say(os.getpid())\n{code}\ntime.sleep(600)"), 5)
    assert ended.failure.fault == fault and cause in ended.failure.cause
    assert gone([int(line) for rank in ended.ranks for line in rank.lines])


def test_a_port_that_another_program_takes_is_a_fault_worth_retrying(gang, tmp_path):
    code = f"""
import socket
if rank == 0:
    open("{tmp_path}/port", "w").write(os.environ["MASTER_PORT"])
    while not os.path.exists("{tmp_path}/taken"): time.sleep(0.05)
    socket.create_server((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
time.sleep(600)
"""
    with ThreadPoolExecutor() as threads:
        running = threads.submit(execute, gang, python(code), 120)
        port = wait_until(lambda: (tmp_path / "port").exists() and (tmp_path / "port").read_text())
        with socket.create_server(("127.0.0.1", int(port))):
            (tmp_path / "taken").touch()
            failure = running.result().failure
    assert failure.fault == "port_clash" and failure.attempts == 3 and "already in use" in failure.cause


def test_nothing_can_take_the_port_of_the_built_in_ranks(gang):
    code = "import socket; socket.create_server((os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT'])))"
    assert (
        execute(
            gang, python(f"if rank == 0: time.sleep(600)\n{code}", inherits_store=True), 120
        ).failure.fault
        == "port_clash"
    )


def test_no_secret_of_a_command_reaches_its_failure(gang):
    failure = execute(
        gang, python("sys.exit(os.environ['HF_TOKEN'])", variables={"HF_TOKEN": "hf_abc123"}), 120
    ).failure
    assert "hf_abc123" not in failure.model_dump_json() and "<HF_TOKEN>" in failure.log


def test_a_command_that_does_not_exist_is_named(gang):
    assert "no-such-program" in execute(gang, Command(("no-such-program",)), 120).failure.cause


def test_the_budget_ends_a_command_that_still_makes_progress(gang, monkeypatch):
    monkeypatch.setattr(gang, "pool", replace(gang.pool, ends_at=time.time() + 3))
    assert execute(gang, python("while True: say(); time.sleep(0.1)"), 120).failure.fault == "budget"


def test_a_killed_actor_takes_its_ranks_and_their_children_with_it(gang, tmp_path):
    code = f"""
print(os.getppid(), os.getpid(), stray(), file=open("{tmp_path}/%d" % rank, "w"), flush=True)
time.sleep(600)
"""
    pids = []

    def kill_an_actor():
        while len(pids) < 12:
            time.sleep(0.1)
            pids[:] = [int(word) for path in tmp_path.iterdir() for word in path.read_text().split()]
        os.kill(pids[0], signal.SIGKILL)

    threading.Thread(target=kill_an_actor, daemon=True).start()
    assert execute(gang, python(code), 120).failure.fault == "node_lost"
    assert gone(pids, 60)
