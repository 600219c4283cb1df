"""Time a case's contenders, check their answers and measure their memory.

Each contender runs in a forked process. So it can be stopped, it compiles from nothing, and no
BLAS thread of its own spins on while the next is timed. The parent must never start JAX's backend.
"""

import contextlib
import ctypes
import importlib
import importlib.util
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

PATIENCE = 300  # seconds for a set-up, a reference, or one run of ours
SLOW = 2  # seconds
FLOAT32_TOL = float(np.finfo(np.float32).eps) ** 0.5  # relative; about jaxdp's default


class Skip(Exception):
    """A contender doesn't take this problem, for the reason given."""


@dataclass
class Job:
    """`call()` is timed, and `read` turns its result into the answer."""

    call: Callable[[], Any]
    read: Callable[[Any], Any] = lambda result: result
    single_use: bool = False  # it keeps state, so each run needs a new job


@dataclass
class Peer:
    """`prepare(problem, tol)` gives a `Job`, with the model in the peer's own form."""

    name: str
    prepare: Callable[[Any, float], Job]
    needs: str = "jax"
    warm_up: Callable[[], Any] = lambda: None  # run in the parent, for all children


@dataclass
class Case:
    """One row of a table: the fastest peer's time over ours, or else its `cost`."""

    name: str
    build: Callable[..., Any]  # (rng, size) -> a problem, or a function that makes it in the child
    ours: Callable[[Any, float | None], Job]  # as `Peer.prepare`; a tol of None is the default
    truth: Callable[[Any, Any, float], Any]  # (problem, our answer, tol) -> the right answer
    peers: Sequence[Peer] = ()
    target: float | None = None
    cost: tuple[str, Callable[[dict, dict], float]] | None = None  # at most `target`
    baseline: "Case | None" = None  # another call of ours, in place of peers
    tol: float = 1e-6
    precisions: Sequence[str] = ("float64",)  # the ratio is for the first
    peers_in_both: bool = False
    budget: float = 20.0  # seconds for one run of a peer
    repeat_for: float = 1.0  # seconds
    needs: str = "jax"


def blocking(function, *args, **kwargs):
    """A call that waits for JAX to finish."""
    return lambda: jax.block_until_ready(function(*args, **kwargs))


def compare(case, options, known_peers=None):
    """A row: the records of our runs and of the peers', by precision."""
    row = {"name": case.name, "target": case.target, "ours": {}, "peers": known_peers or {}}
    if not importlib.util.find_spec(case.needs):
        return row | {"ours": {case.precisions[0]: {"skipped": f"{case.needs} is not installed"}}}
    problem, truth = case.build(np.random.default_rng(options.seed), options.size), None
    for precision in case.precisions:
        record = _isolated(_measure, case, case.ours, problem, truth, precision)
        truth = record.pop("truth", truth)
        row["ours"][precision] = record

    first = case.precisions[0]
    if case.baseline:
        row["peers"] = {first: {case.baseline.name: compare(case.baseline, options)["ours"][first]}}
    elif truth is not None and not (options.ours or known_peers):
        for precision in case.precisions if case.peers_in_both else [first]:
            row["peers"][precision] = _race(case, problem, truth, precision, options.budget)
    if case.cost:
        label, cost = case.cost
        row["cost"] = [label, None]
        with contextlib.suppress(KeyError):  # something it needs was not measured
            row["cost"][1] = cost(row["ours"][first], fastest(row["peers"].get(first, {}))[1])
    return row


def fastest(records):
    """The name and record of the fastest right answer or, with none, of a run that was stopped."""
    for key in ("seconds", "over"):
        if timed := [(name, record) for name, record in records.items() if key in record]:
            return min(timed, key=lambda item: item[1][key])
    return "", {}


def machine():
    """The device and the versions, in words."""
    about = _isolated(lambda: {"device": jax.devices()[0].device_kind})
    cpu = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1] or "a CPU"
    cores = len(os.sched_getaffinity(0))
    text = f"device {about.get('device', about)}, {cores} cores of {cpu}, jax {jax.__version__}"
    return text + "; FIRST CALLS USE A COMPILATION CACHE" * bool(
        jax.config.jax_compilation_cache_dir
    )


def _race(case, problem, truth, precision, budget):
    """The peers' records. One that is clearly slower than an earlier one is stopped."""
    records, limit = {}, budget or case.budget
    for peer in case.peers:
        if not importlib.util.find_spec(peer.needs):
            records[peer.name] = {"skipped": "not installed"}
            continue
        importlib.import_module(peer.needs)
        peer.warm_up()
        record = _isolated(_measure, case, peer.prepare, problem, truth, precision, limit)
        records[peer.name] = record
        limit = min(limit, 1.5 * record.get("seconds", np.inf) + 0.2)
    return records


def _measure(case, prepare, problem, truth, precision, limit=None):
    """The record of one contender; a `limit` on each run marks a peer, which starts warm."""
    jax.config.update("jax_enable_x64", precision == "float64")
    problem = problem() if callable(problem) else problem
    tol = _tolerance(case, precision, truth) if limit or precision == "float64" else None
    job = prepare(problem, tol)

    def run(job):
        with _deadline(limit or PATIENCE):
            start = time.perf_counter()
            result = job.call()
            return time.perf_counter() - start, result

    first, result = run(job)
    answer = np.array(job.read(result), float)
    del result
    times, end = [first], time.perf_counter() + case.repeat_for
    memory = _watch_memory()
    # A peer's slow run isn't repeated. Our first one, which compiles, is never the only one.
    while (len(times) < 3 or time.perf_counter() < end) and not (
        min(times) > SLOW and (limit or len(times) > 1)
    ):
        job = prepare(problem, tol) if job.single_use else job
        times.append(run(job)[0])
    record = {"seconds": min(times), "first": first, "runs": len(times), "memory": memory()}
    record["model"] = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(problem))

    del job
    if truth is None:
        with jax.enable_x64(True):
            exact = case.truth(problem, answer, _tolerance(case, precision, answer) / 20)
            record["truth"] = truth = np.asarray(exact, float)
    if answer.shape != truth.shape:
        raise ValueError(f"the answer has shape {answer.shape}, not {truth.shape}")
    differs = answer != truth  # equal infinities agree
    record["error"] = error = float(abs(answer[differs] - truth[differs]).max(initial=0))
    # The slack is for the reference's own error, and for a default tol that is only "about" ours.
    if not error <= _tolerance(case, precision, truth) * (1.05 if tol else 2):
        record["failed"] = f"off by {error:.2g}, in {record.pop('seconds'):.2g} s"
    return record


def _tolerance(case, precision, values):
    if precision == "float64":
        return case.tol
    return max(case.tol, FLOAT32_TOL * float(abs(values[np.isfinite(values)]).max(initial=0)))


def _watch_memory():
    """A function that gives the peak bytes in use from now on, less those in use now."""
    if stats := jax.devices()[0].memory_stats():  # a GPU's peak can't be reset: an upper bound
        return lambda: jax.devices()[0].memory_stats()["peak_bytes_in_use"] - stats["bytes_in_use"]

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)  # or memory freed by the first call would hide the next's
    with contextlib.suppress(OSError):  # some sandboxes can't reset the peak
        Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    return lambda: peak() - before


_allowed = multiprocessing.RawValue("d")  # tells the parent which deadline ended a child


@contextlib.contextmanager
def _deadline(seconds):
    """End this process, even inside compiled code, if the block takes longer."""
    _allowed.value = seconds
    signal.setitimer(signal.ITIMER_REAL, seconds)
    yield
    _allowed.value = 0
    signal.setitimer(signal.ITIMER_REAL, PATIENCE)


def _isolated(function, *args):
    """The record that `function` returns in a child process, or one that says why there is none."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child():
        os.setpgid(0, 0)
        os.dup2(2, 1)  # what peers print stays out of the table
        _allowed.value = 0
        signal.alarm(PATIENCE)
        try:
            sender.send(function(*args))
        except Skip as reason:
            sender.send({"skipped": str(reason)})
        except Exception as error:
            sender.send({"failed": f"{type(error).__name__}: {error}".splitlines()[0][:200]})

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        if process.exitcode == -signal.SIGALRM and _allowed.value:
            return {"over": _allowed.value}
        return {"failed": f"ended by {signal.strsignal(abs(process.exitcode))}"}
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
        process.join()
