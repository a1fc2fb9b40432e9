import os
import time
from functools import partial

import psutil
import pytest

from al_experiments.runtime.processes import start_in_processes

TIMEOUT_SECONDS = 60


@pytest.mark.filterwarnings("error")
def test_start_in_processes_runs_ahead_of_the_caller_and_ends_workers_on_an_error(tmp_path):
    def record_and_sleep(index):
        (tmp_path / f"{index}-{os.getpid()}").touch()
        time.sleep(TIMEOUT_SECONDS * (index == 5))

    def interrupt_after_last_call_starts():
        with start_in_processes([partial(record_and_sleep, index) for index in range(6)], 2):
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not list(tmp_path.glob("5-*")):
                assert time.monotonic() < deadline
                time.sleep(0.01)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupt_after_last_call_starts()
    (marker,) = tmp_path.glob("5-*")
    assert not psutil.pid_exists(int(marker.name.removeprefix("5-")))
