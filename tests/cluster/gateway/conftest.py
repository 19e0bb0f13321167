import httpx
import openai
import pytest

from tests.support.scripted import ScriptedBackend, gateway_for


@pytest.fixture(scope="module")
def _served():
    backend = ScriptedBackend()
    with gateway_for(backend) as gateway:
        yield backend, gateway


@pytest.fixture
def backend(_served):
    _served[0].reset()
    return _served[0]


@pytest.fixture(scope="module")
def gateway(_served):
    return _served[1]


@pytest.fixture(scope="module")
def client(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def http(gateway):
    with httpx.Client(base_url=gateway.url, timeout=60) as http:
        yield http
