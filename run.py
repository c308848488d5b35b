"""Set up `.venv` if need be, then run the coal-mining example or the checks. `run` and `run.cmd` start this.

It runs on Python 3.6 too, so that it can find a later one or say that there is none.
"""

import csv
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
OLDEST_MINOR = 11
TESTED_TORCH = "torch==2.13.0"

_IS_RECENT = f"import sys; sys.exit(sys.version_info < (3, {OLDEST_MINOR}))"
# Without its `pyvenv.cfg`, the environment's Python would install into the system.
_IS_ENVIRONMENT = "import os, pip, sys; sys.exit(not os.path.samefile(sys.prefix, sys.argv[1]))"


def main(command: str = "", *options: str) -> None:
    if command == "example":
        install(".")
        python("examples/coal.py")
    elif command == "tests":
        # pip would compile every module, which doubles its time. Python compiles those that are used, and keeps them.
        install(".[test]", "--no-compile")
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        python("-m", "ruff", "check", ".")
        python("-m", "ruff", "format", "--check", ".")
        workers = "--numprocesses", "auto", "--maxprocesses", "4", "--dist", "worksteal"
        side_by_side(("-m", "mypy"), ("-m", "pytest", "--quiet", *workers, *options))
    else:
        say("usage: ./run example | tests")
        sys.exit(2)


def install(project: str, *options: str) -> None:
    if not is_sound():
        create()
    # Installing is slow, so it happens only when something has changed since the last time.
    stamp = VENV / "installed"
    if stamp.exists() and fingerprint(project).encode() in stamp.read_bytes():
        return
    say("Installing into .venv ...")
    pip = ("-m", "pip", "install", "--quiet", *options)
    if not succeeds(PYTHON, *pip, "--no-deps", TESTED_TORCH):
        say(f"{TESTED_TORCH} is not to be had here, so pip chooses another version.")
    python(*pip, "--editable", project)
    stamp.write_text(f"{fingerprint('.')}\n{fingerprint(project)}\n")


def is_sound() -> bool:
    starts = succeeds(PYTHON, "-c", _IS_RECENT) and succeeds(PYTHON, "-c", _IS_ENVIRONMENT, str(VENV))
    return starts and all(map(is_whole, distributions()))


def is_whole(distribution: Path) -> bool:
    """Whether a package still has its files. pip takes that for granted, so installing again would not mend it."""
    try:
        rows = csv.reader((distribution / "RECORD").read_text("utf-8").splitlines())
        return all((distribution.parent / name).exists() for name, *_ in rows if not name.endswith(".pyc"))
    except (OSError, ValueError, csv.Error):
        return False


def distributions() -> list:
    folder = "Lib/site-packages" if os.name == "nt" else "lib/*/site-packages"
    return sorted(VENV.glob(f"{folder}/*.dist-info"))


def fingerprint(project: str) -> str:
    """Of the requirements, the packages that are there, and the folder that the editable install points to."""
    requirements = project, TESTED_TORCH, (ROOT / "pyproject.toml").read_bytes()
    state = requirements, [each.name for each in distributions()], str(ROOT)
    return hashlib.sha256(ascii(state).encode()).hexdigest()


def create() -> None:
    base = recent_python()
    if os.path.lexists(VENV):
        say("Replacing .venv, which is damaged or was made for another Python.")
        if VENV.is_symlink() or VENV.is_file():
            VENV.unlink()  # What a link points to is not ours to clear.
    if subprocess.call([base, "-m", "venv", "--clear", str(VENV)]):
        sys.exit(f"{base} could not create .venv. If that environment is active or in use, leave it and try again.")


def recent_python() -> str:
    """This one, or else one on the path under a name such as `python3.12`, unless the user has chosen."""
    names = [*(f"python3.{OLDEST_MINOR + later}" for later in range(10)), "py"]
    others = [] if os.environ.get("PYTHON") else names
    for candidate in filter(None, [sys.executable, *map(shutil.which, others)]):
        if succeeds(candidate, "-c", _IS_RECENT):
            return candidate
    sys.exit(
        f"Quivers needs Python 3.{OLDEST_MINOR} or later, and {sys.executable} is {sys.version.split()[0]}.\n"
        "Install a later one, and set PYTHON to its path if it is not found."
    )


def succeeds(*command: str) -> bool:
    try:
        return not subprocess.call(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    except OSError:
        return False


def python(*arguments: str) -> None:
    side_by_side(arguments)


def side_by_side(*commands: tuple) -> None:
    """Run the environment's Python with each list of arguments, and stop if any fails."""
    processes = [subprocess.Popen([PYTHON, *arguments], cwd=ROOT) for arguments in commands]
    try:
        codes = [process.wait() for process in processes]
    finally:
        for process in processes:
            process.wait()  # It gets Ctrl-C too, and may have a report to finish.
    for process in processes[:-1]:
        if process.returncode:
            say(f"`python {' '.join(process.args[1:])}` failed, and its report is further up.")
    if any(codes):
        sys.exit(next(filter(None, codes)))


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
