"""The source of the last release, which later ones must run beside and read the data of."""

import subprocess
import tarfile

from .deployment import ROOT

#: Stored format 1.
COMMIT = "d475748"


def unpack(folder):
    """Return the folders to put on PYTHONPATH. The clone must have its history."""
    archive = folder / "released.tar"
    subprocess.run(["git", "archive", "-o", archive, COMMIT, "packages"], cwd=ROOT, check=True)
    with tarfile.open(archive) as packages:
        packages.extractall(folder, filter="data")
    return sorted(folder.glob("packages/*/src"))
