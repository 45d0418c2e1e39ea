import pytest
import torch


@pytest.fixture(params=["blas", "onednn"])
def each_kernel(request, monkeypatch):
    """Both ways of multiplying, whichever this CPU would choose."""
    if request.param == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN")
    monkeypatch.setattr("ratchet.models.products.USES_ONEDNN", request.param == "onednn")
