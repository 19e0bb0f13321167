import pytest

from tests.support.checkpoints import SMOL
from tests.support.served import Served


@pytest.fixture(scope="session")
def smol():
    """SmolLM2-135M in float32 at TP=2. Tests leave it ready and idle."""
    with Served(SMOL, "-tp", 2, "--dtype", "float32", "--max-model-len", 2048) as served:
        yield served
