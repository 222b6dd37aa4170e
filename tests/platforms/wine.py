"""Windows Python under Wine, set up in `.wine/` and kept there until the versions change."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import tomllib
import uuid
from importlib import metadata

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.commands import ROOT, Started
from tests.platforms.forwarding_dll import forwarding_dll

HOME = ROOT / ".wine"
PYTHON = HOME / "python"
_VERSION = "3.11"
_MARKERS = {"os_name": "nt", "sys_platform": "win32", "platform_system": "Windows"}
_MARKERS |= {"platform_machine": "AMD64", "python_version": _VERSION, "extra": ""}
# Torch needs Microsoft's own C and C++ runtimes, which come with Python, in place of Wine's.
_RUNTIMES = (
    "ucrtbase,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait,vcruntime140,vcruntime140_1,concrt140"
)
_VARIABLES = {
    "WINEPREFIX": str(HOME / "prefix"),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": f"mscoree,mshtml,winedbg.exe,winemenubuilder.exe=d;{_RUNTIMES},vcomp140=n,b",
    "KMP_AFFINITY": "disabled",
    "LC_ALL": "C.UTF-8",  # How Wine reads file names. Python's own encoding is then cp1252.
}


def _packages():
    """All that the project needs on Windows. Pip would read the markers as this machine's."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted, found = project["dependencies"], set()
    while wanted:
        requirement = Requirement(wanted.pop())
        name = canonicalize_name(requirement.name)
        if name not in found and (not requirement.marker or requirement.marker.evaluate(_MARKERS)):
            found.add(name)
            with contextlib.suppress(metadata.PackageNotFoundError):  # One that only Windows needs.
                wanted += metadata.requires(name) or []
    return sorted(found)


def set_up():
    if missing := [program for program in ("wine", "micromamba") if not shutil.which(program)]:
        pytest.exit(f"Not on the PATH: {', '.join(missing)}. See docs/platforms.md.", returncode=1)
    packages, constraints, stamp = _packages(), ROOT / "constraints.txt", HOME / "installed.txt"
    contents = f"{_VERSION} {packages}\n{constraints.read_text()}"
    if stamp.exists() and stamp.read_text() == contents:
        return
    shutil.rmtree(HOME, ignore_errors=True)
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", PYTHON, "--platform=win-64"]
    subprocess.run(
        [*create, "--override-channels", "--channel=conda-forge", f"python={_VERSION}"], check=True
    )
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--constraint", constraints]
    install += ["--target", PYTHON / "Lib/site-packages", "--platform=win_amd64", "--upgrade"]
    subprocess.run([*install, f"--python-version={_VERSION}", *packages], check=True)
    subprocess.run(["wine", "wineboot", "--init"], env=os.environ | _VARIABLES, check=True)
    # Wine 8 lacks this part of Windows 10, from which W&B's Go and Rust code takes its random bytes.
    if not (library := HOME / "prefix/drive_c/windows/system32/bcryptprimitives.dll").exists():
        library.write_bytes(forwarding_dll(library.name, "ProcessPrng", "advapi32.SystemFunction036"))
    stamp.write_text(contents)


def windows_path(path):
    return "Z:" + os.path.abspath(path).replace("/", "\\")


class OnWindows(Started):
    """A command of Windows Python. Its output takes a pipe, as Wine cannot hand it a file."""

    def __init__(self, *arguments, python=PYTHON / "python.exe", **environment):
        self.mark = uuid.uuid4().hex
        marked = {"PYTHONPATH": windows_path(ROOT), "TEST_MARK": self.mark}
        self.process = subprocess.Popen(
            ["wine", python, *map(str, arguments)],
            env=os.environ | _VARIABLES | marked | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        self._lines = []
        self._reader = threading.Thread(target=self._lines.extend, args=[self.process.stdout], daemon=True)
        self._reader.start()

    @property
    def output(self):
        return b"".join(self._lines).decode("cp1252", "replace")

    def wait(self):
        code = self.process.wait(600)
        self._reader.join(2)  # Wine's services may hold the pipe.
        return code

    def family(self, role=""):
        """Without Wine's services, which the first command starts and the others share."""
        return [process for process in super().family(role) if _is_ours(process)]


def _is_ours(process):
    with contextlib.suppress(psutil.Error):
        return process.name().startswith(("python", "wandb"))
