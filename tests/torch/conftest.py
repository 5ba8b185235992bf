"""Fixtures that the tests of torch share."""

import pytest

from tests.support.gpus import Gpus


@pytest.fixture
def gpus(monkeypatch, request):
    import torch._dynamo  # noqa: F401 - it lists torch's functions once, and must not find the stand-ins

    return Gpus(monkeypatch, getattr(request, "param", 0))
