"""Dry runs of installing the package: with each of its extras, and beside model servers.

    resolve.py extras        every extra, on the oldest and the newest Python
    resolve.py vllm|sglang   beside that package's newest release; prints the versions chosen

Needs Python 3.11 or newer, uv, and pip 25.3 or newer, whose dry run downloads no wheel.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import tomllib

ROOT = Path(__file__).parent.parent
PYTHONS = ("3.10", "3.14")


def note(text):
    print(text, file=sys.stderr, flush=True)


def check_extras():
    """With uv, because pip reads markers only for the Python that runs it."""
    project = ROOT / "pyproject.toml"
    for extra in tomllib.loads(project.read_text())["project"]["optional-dependencies"]:
        for python in PYTHONS:
            command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", project]
            command += ["--extra", extra, "--python-version", python]
            # This extra is for a torch that does not come from PyPI.
            command += ["--excludes", "/dev/stdin"] if extra == "cu12" else []
            subprocess.run(command, input=b"torch", stdout=subprocess.DEVNULL, check=True)
            note(f"{extra} resolves on Python {python}")


class Unresolved(Exception):
    """Holds what pip said."""


def dry_run(*arguments):
    """The metadata of each package that pip would install in an empty environment."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed"]
    command += ["--only-binary", ":all:", "--report", "-", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise Unresolved(done.stderr)
    return [package["metadata"] for package in json.loads(done.stdout)["install"]]


def name_of(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def without_missing(wanted, complaint):
    """A server may need a wheel from an index of its own. What needs that wheel is replaced by
    its other requirements, which must still fit. None if that is not pip's complaint."""
    found = re.search(
        r"satisfies the requirement ([^\s;]+).*?(?: \(from (\S+)\))? \(from v", complaint
    )
    if found is None:
        return None
    missing, parent = name_of(found[1]), found[2] and name_of(found[2])
    rest = [need for need in wanted if name_of(need) != (parent or missing)]
    if rest == wanted:
        return None
    note(f"leaving out {found[1]}, of which the index has no wheel")
    for package in dry_run("--no-deps", *set(wanted) - set(rest)) if parent else ():
        rest += [need for need in package["requires_dist"] if name_of(need) != missing]
    return rest


def check_beside(server):
    # Unpinned, pip would go back to any old release that fits.
    (newest,) = dry_run("--no-deps", server)
    wanted = [release := f"{server}=={newest['version']}"]
    while True:
        try:
            packages = dry_run(f"{ROOT}[cu13]", *wanted)
            break
        except Unresolved as error:
            if (wanted := without_missing(wanted, str(error))) is None:
                sys.exit(f"pip cannot put the package beside {release}:\n{error}")
    print(*sorted(f"{package['name']}=={package['version']}" for package in packages), sep="\n")
    whole = wanted == [release]
    note(f"pip resolves the package with {release if whole else f'the rest of {release}'}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["extras"]:
            check_extras()
        case ["vllm" | "sglang" as server]:
            check_beside(server)
        case _:
            sys.exit(__doc__)
