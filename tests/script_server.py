"""Runs scripts in forks of a process that has imported torch, which saves seconds for each.

It reads one JSON request from each line of its input, and answers with the script's exit status.
A script imports Quickmatch itself, and exits as any Python program does. See support.run_script.
"""

import json
import os
import select
import signal
import sys

import torch  # noqa: F401


def wait_for(child: int, timeout: float) -> int:
    handle = os.pidfd_open(child)
    if not select.select([handle], [], [], timeout)[0]:
        os.kill(child, signal.SIGKILL)
    os.close(handle)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def serve() -> dict | None:
    """Returns the request in each child, and None in the server once its input ends."""
    for line in sys.stdin:
        request = json.loads(line)
        if (child := os.fork()) == 0:
            return request
        print(wait_for(child, request["timeout"]), flush=True)
    return None


if __name__ == "__main__" and (request := serve()):
    for descriptor, path in enumerate([os.devnull, *request["outputs"]]):
        os.dup2(os.open(path, os.O_RDWR), descriptor)
    os.environ.clear()
    os.environ.update(request["environment"])
    exec(request["source"])
