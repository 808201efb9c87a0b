import pytest


@pytest.fixture
def place(device):
    """PyTorch's name for the device."""
    return "cuda" if device == "gpu" else "cpu"
