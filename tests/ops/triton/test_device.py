import pytest
import torch

from octavo.errors import InputError
from octavo.ops.triton.device import get_device_properties, require_supported_device


def mock_gpu(monkeypatch, name, capability):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)


@pytest.mark.parametrize("check", [require_supported_device, get_device_properties.__wrapped__])
def test_turing_gpu_raises_input_error(monkeypatch, check):
    mock_gpu(monkeypatch, "Tesla T4", (7, 5))
    with pytest.raises(InputError, match=r"cuda:0 \(Tesla T4\) has compute capability 7\.5.*requires 8\.0"):
        check(torch.device("cuda", 0))
