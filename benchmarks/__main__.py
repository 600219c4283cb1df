"""Time jaxdp beside its peers, check every answer, and print a Markdown table. Needs Linux."""

import argparse
import importlib
import json
import os
import sys
from pathlib import Path

SUITES = ("core", "targets", "wide", "graph", "forms", "caution", "interfaces", "gpu")


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", help=f"a suite {SUITES}, then parts of the names of cases to run")
    add("--size", type=float, default=1.0, help="a factor on the size of the problems")
    add("--seed", type=int, default=0)
    add("--json", type=Path, help="write every measurement to this file")
    add("--ours", action="store_true", help="skip the peers")
    add("--peers-from", type=Path, help="reuse the peers' times from an earlier --json")
    add("--budget", type=float, help="seconds allowed for one run of a peer")
    add("--full", action="store_true", help="wide: float32 too; interfaces: every combination")
    add("--list", action="store_true", help="name the cases, and run nothing")
    add("--mdpax-python", help="the Python of an environment that has MDPax")
    add("--folder", type=Path, help="graph: take the models from its .npz files")
    add("--no-tests", action="store_true", help="gpu: skip the tests")
    options = parser.parse_intermixed_args()
    options.suite = options.words.pop(0) if options.words[:1] in ([s] for s in SUITES) else "core"
    return options


def main():
    options = parse()
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they slow the peers
        os.environ.pop(name, None)
    from benchmarks import harness, table  # only now: OpenBLAS reads its settings on import

    suite = importlib.import_module(f"benchmarks.suites.{options.suite}")
    cases = suite.cases(options)
    cases = [case for case in cases if any(word in case.name for word in options.words or [""])]
    if not cases:
        sys.exit(f"no case of {options.suite} matches {options.words}; see --list")
    if options.list:
        return print(*(case.name for case in cases), sep="\n")
    known = {}
    if options.peers_from:
        earlier = json.loads(options.peers_from.read_text())
        if (earlier["size"], earlier["seed"]) != (options.size, options.seed):
            sys.exit(f"{options.peers_from} has size {earlier['size']} and seed {earlier['seed']}")
        known = {row["name"]: row["peers"] for row in earlier["rows"]}

    tests_failed = options.suite == "gpu" and not options.no_tests and suite.run_tests()
    report = {"size": options.size, "seed": options.seed, "machine": harness.machine(), "rows": []}
    for case in cases:
        report["rows"].append(harness.compare(case, options, known.get(case.name)))
        print(table.progress(report["rows"][-1]), file=sys.stderr, flush=True)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1))
    print(table.render(suite.__doc__, report))
    sys.exit(bool(tests_failed) or any(table.failed(row) for row in report["rows"]))


if __name__ == "__main__":
    main()
