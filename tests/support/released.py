"""The source of each released format, whose stored data later releases must read."""

import subprocess
import tarfile

from .deployment import ROOT

#: Stored formats 1 and 2.
COMMITS = ["d475748", "aa551f5"]


def unpack(folder, commit=COMMITS[0]):
    """Return the folders to put on PYTHONPATH. The clone must have its history."""
    archive = folder / "released.tar"
    subprocess.run(["git", "archive", "-o", archive, commit, "packages"], cwd=ROOT, check=True)
    with tarfile.open(archive) as packages:
        packages.extractall(folder, filter="data")
    return sorted(folder.glob("packages/*/src"))
