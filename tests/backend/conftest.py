import subprocess

import pytest

from tests.support.deployment import ROOT

from . import tasks


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The source folders of the first release, for PYTHONPATH."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", "d475748", "packages"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return sorted(folder.glob("packages/*/src"))


@pytest.fixture(params=["per-task", "shared"])
def layout(request):
    return request.param


@pytest.fixture
def deployment(deployment, layout):
    options = {"result_channel_prefix": deployment.name("result-"), "result_layout": layout}
    deployment.configure(
        imports=[tasks.__name__],
        result_backend=deployment.url,
        result_backend_transport_options=options,
    )
    return deployment


@pytest.fixture
def sig(deployment):
    """Make a signature on the deployment's app."""
    return lambda name, *args, **options: deployment.app.signature(name, args, **options)
