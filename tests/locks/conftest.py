import pytest

from . import tasks


@pytest.fixture
def deployment(deployment):
    """With results on KubeMQ, and the tasks of this folder."""
    deployment.configure(
        result_backend=deployment.url,
        result_backend_transport_options={"result_channel_prefix": deployment.name("result-")},
        imports=[tasks.__name__],
    )
    return deployment
