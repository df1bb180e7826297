"""`cubin-launcher doctor`: runs the checks in a process of their own, which may crash."""

import json
import os
import signal
import subprocess
import sys

from .. import disk_cache

_START = f"""
import sys
sys.path[:] = sys.argv[3:]
from {__package__}.doctor_checks import main
main(int(sys.argv[1]), sys.argv[2])
"""


def examine() -> int:
    """Prints each check's verdict. Returns 0 if the quick start works as far as it can run here."""
    reading, writing = os.pipe()
    command = [sys.executable, "-X", "faulthandler", "-c", _START, str(writing)]
    command += [str(disk_cache.build_dir()), *sys.path]
    verdicts: dict[str, str] = {}
    running = "start"
    with (
        open(reading) as reports,
        subprocess.Popen(command, pass_fds=[writing], stdin=subprocess.DEVNULL) as process,
    ):
        os.close(writing)
        for verdict, name, text in map(json.loads, reports):
            if verdict == "running":
                running = name
            else:
                verdicts[name] = verdict
                _show(verdict, name, text)
    if process.returncode != 0 or running != "exit":
        verdicts[running] = "FAILED"
        _show("FAILED", running, f"the process ended {_how(process.returncode)}; see stderr")
    if "FAILED" in verdicts.values():
        print("The quick start would not work. Mend the first failure, and run doctor again.")
        return 1
    if verdicts["launch"] == "ok":
        print("The quick start works.")
    else:
        print("Building works. With no GPU, loading and launching a kernel were not tried.")
    return 0


def _show(verdict: str, name: str, text: str) -> None:
    print(f"{verdict:8}{name}: {text}", flush=True)


def _how(status: int) -> str:
    if status >= 0:
        return f"with status {status}"
    return f"on signal {-status} ({signal.strsignal(-status)})"
