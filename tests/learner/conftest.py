import pytest

from pawl_core._models import load_model
from pawl_learner._policy import Policy


@pytest.fixture
def policy(tiny_model):
    return Policy(*load_model(str(tiny_model), "cpu"), rank=4, depth=1)
