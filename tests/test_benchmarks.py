"""The benchmark command runs, and tells right answers from wrong ones. No time is asserted."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")

RACE = """
import argparse, json, time
import numpy as np
from benchmarks.harness import Case, Job, Peer, compare

def gives(value):
    return lambda problem, tol: Job(lambda: np.array([value]))

peers = [
    Peer("wrong", gives(1.00001)),
    Peer("absent", gives(1), needs="no_such_package"),
    Peer("right", gives(1)),
    Peer("endless", lambda problem, tol: Job(lambda: time.sleep(600))),
]
case = Case("one", lambda rng, size: 0, gives(1), lambda *_: [1], peers, budget=60, repeat_for=0)
print(json.dumps(compare(case, argparse.Namespace(seed=0, size=1, ours=False, budget=None))))
"""


def python(*arguments):
    """In a new process, because the harness forks, which JAX can't do once it has started."""
    root, environment = Path(__file__).parents[1], os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=root, env=environment, text=True)


def test_the_command_checks_and_tabulates_a_case(tmp_path):
    file = tmp_path / "report.json"
    table = python("-m", "benchmarks", "targets", "tiny", "--json", file)
    (row,) = json.loads(file.read_text())["rows"]
    assert row["ours"]["float32"]["error"] < 3e-3
    assert f"| {row['name']} |" in table


def test_only_right_and_finished_peers_are_timed():
    peers = json.loads(python("-c", RACE))["peers"]["float64"]
    assert [name for name, record in peers.items() if "seconds" in record] == ["right"]
    assert peers["wrong"]["failed"].startswith("off by 1e-05")
    assert peers["absent"] == {"skipped": "not installed"}
    assert "over" in peers["endless"]
