import pathlib

import pytest

from benchmarks import processes


@pytest.mark.skipif(not processes.loopback_only(), reason="gloo would listen beyond loopback")
@pytest.mark.slow
def test_two_real_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pathlib.Path(__file__).parents[1]))
    assert "2 processes agree" in processes.run_pair("one_of_two", str(tmp_path), timeout=240)
