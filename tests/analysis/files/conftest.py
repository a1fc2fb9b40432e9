import pytest

from analysis.files.reading import text


@pytest.fixture(params=["one chunk", "many chunks", "wide rows"])
def path(tmp_path, request, monkeypatch):
    """With tiny chunks, all but the first lines go through Arrow's parser or splitter."""
    if request.param != "one chunk":
        monkeypatch.setattr(text, "FIRST_BYTES", 64)
        monkeypatch.setattr(text, "CHUNK_BYTES", 256)
    if request.param == "wide rows":
        monkeypatch.setattr(text, "MAX_ARROW_COLUMNS", 1)
    return tmp_path / "alpha.dat"
