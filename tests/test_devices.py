"""Several devices and hosts. JAX fixes its devices at start-up, so each test is a program."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def start(*arguments, devices):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # compiles sooner, and shards the same
    }
    command = [sys.executable, "-m", "tests.on_devices", *map(str, arguments)]
    return subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def assert_pass(*programs):
    try:
        for program in programs:
            printed = program.communicate(timeout=300)[0]
            assert program.returncode == 0 and "checked" in printed, printed
    finally:
        for program in programs:
            program.kill()


def test_a_batch_of_any_size_over_four_devices():
    assert_pass(start("batch", devices=4))


def test_a_solve_inside_a_users_own_shard_map():
    assert_pass(start("own_shard_map", devices=4))


@pytest.mark.slow
def test_the_states_of_every_kind_of_model_over_four_devices():
    assert_pass(start("states", devices=4))


@pytest.mark.slow
def test_two_processes_on_loopback():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    assert_pass(*(start("hosts", port, rank, devices=2) for rank in range(2)))
