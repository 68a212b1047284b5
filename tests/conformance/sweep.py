"""Runs the sweep. Usage: python -m tests.conformance [--samples N] [--log FILE] [PATTERN ...]"""

import argparse
import collections
import fnmatch
import json
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch

import quickmatch

from .entries import all_entries
from .known_differences import is_known

SECONDS_PER_ENTRY = 600  # some of eager's float16 kernels are very slow


def run_entry(checks, samples):
    torch.manual_seed(0)
    quickmatch._C.clear_counters()
    started = time.process_time()
    compared, refused, failures = 0, [], []
    for label, check in checks(samples):
        try:
            if check():
                compared += 1
            else:
                refused.append(label)
        except Exception as error:
            failures.append(f"{label}: {type(error).__name__}: {error}"[:600])
    return {
        "status": "failed" if failures else "passed" if compared else "empty",
        "checks": compared + len(failures),
        "failures": failures,
        "refused by eager": refused,
        "library": [name for name in quickmatch._C.counters() if name.startswith("aten::")],
        "seconds": round(time.process_time() - started, 2),
    }


def append(log, name, **record):
    with log.open("a") as file:
        print(json.dumps({"name": name, **record}), file=file)


def read(log):
    return {record["name"]: record for record in map(json.loads, log.read_text().splitlines())}


def work(entries, names, samples, log):
    for name in names:
        # This stands unless the entry finishes.
        append(log, name, status="crashed", failures=["the process died or hung"])
        signal.alarm(SECONDS_PER_ENTRY)
        try:
            record = run_entry(entries[name], samples)
        except Exception:
            record = {"status": "failed", "failures": [traceback.format_exc()]}
        append(log, name, **record)


def run(entries, names, samples, log):
    """Works in a forked child, and starts another after the entry that kills it."""
    for name in names:
        append(log, name, status="pending")
    while remaining := [n for n, r in read(log).items() if r["status"] == "pending" and n in names]:
        if (child := os.fork()) == 0:
            try:
                work(entries, remaining, samples, log)
            finally:
                os._exit(0)
        os.waitpid(child, 0)


def report(records):
    """Prints the outcome, and returns whether it is just what known_differences.py says."""
    surprises = 0
    for record in records:
        failures = [f"{record['name']} {failure}" for failure in record["failures"]]
        unlisted = [
            each for each in failures if record["status"] == "crashed" or not is_known(each)
        ]
        if unlisted:
            surprises += 1
            print(" ".join(unlisted[0].split()), f"({len(unlisted) - 1} more)")
    counts = collections.Counter(record["status"] for record in records)
    checks = sum(record.get("checks", 0) for record in records)
    compared = len(records) - counts["empty"]
    compiled = sum(record["status"] == "passed" and not record["library"] for record in records)
    print(
        f"{counts['passed']} of {compared} entries pass ({counts['passed'] / max(compared, 1):.2%})"
        f" in {checks} checks. {counts['crashed']} crash; {surprises} fail for no listed reason."
        f" Eager accepts no sample of {counts['empty']} more."
        f" Of those that pass, {compiled} make no library call."
    )
    return compared > 0 and surprises == 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help='such as "*/float32" or "add/*"')
    parser.add_argument("--samples", type=int, default=6, help="for each entry; 0 for all")
    parser.add_argument("--every", type=int, default=1, help="run only each Nth entry")
    parser.add_argument("--log", type=Path, help="keeps results, and skips what passed before")
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    entries = all_entries()
    names = [n for n in entries if any(fnmatch.fnmatchcase(n, p) for p in options.patterns)]
    names = names[:: options.every]
    with tempfile.TemporaryDirectory() as scratch:
        log = options.log or Path(scratch, "log")
        log.touch()
        passed = {name for name, record in read(log).items() if record["status"] == "passed"}
        run(entries, [name for name in names if name not in passed], options.samples, log)
        records = read(log)
    return 0 if report([records[name] for name in names]) else 1


if __name__ == "__main__":
    sys.exit(main())
