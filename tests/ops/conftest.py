import pytest

from tests.support.scripted import ScriptedBackend, gateway_for


@pytest.fixture(scope="module")
def _served():
    backend = ScriptedBackend()
    with gateway_for(backend, api_key="secret") as gateway:
        yield backend, gateway.url


@pytest.fixture
def backend(_served):
    _served[0].reset()
    return _served[0]


@pytest.fixture
def url(_served):
    """Of the real gateway, with an API key, in front of ``backend``."""
    return _served[1]
