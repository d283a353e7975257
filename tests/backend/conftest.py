import pytest

from . import tasks


@pytest.fixture
def deployment(deployment):
    options = {"result_channel_prefix": deployment.name("result-")}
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
