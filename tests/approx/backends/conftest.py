import pytest

from approx.backends.torch import devices, fusion


@pytest.fixture(
    params=[
        "numba",
        "gpu code on the cpu",
        "mps code on the cpu",
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    if request.param == "gpu code on the cpu":
        monkeypatch.setattr(fusion, "FUSED_DEVICES", {"cpu"})
        monkeypatch.setattr(fusion, "compile_for", lambda function, *variant: function)
    if request.param == "mps code on the cpu":
        monkeypatch.setattr(devices, "SINGLE_DEVICES", {"cpu"})
    return "cuda" if request.param == "cuda" else "cpu"
