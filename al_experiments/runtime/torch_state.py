"""Temporary control of torch's global settings, which restores the caller's afterwards."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import threadpoolctl
import torch
from torch import backends


class GlobalSetting(NamedTuple):
    """A global setting and its `accepted` values. The first is set if the current one is not."""

    read: Callable[[], object]
    write: Callable[[Any], object]
    accepted: tuple[object, ...]


def _wrap_attribute(owner: object, name: str, *accepted: object) -> GlobalSetting:
    return GlobalSetting(partial(getattr, owner, name), partial(setattr, owner, name), accepted)


def _list_precision_settings(precision: str, *operations: object) -> list[GlobalSetting]:
    accepted = (precision, "none") if precision == "ieee" else (precision,)
    return [_wrap_attribute(operation, "fp32_precision", *accepted) for operation in operations]


def _list_process_settings(device: str, precision: str) -> list[GlobalSetting]:
    mkldnn: Any = backends.mkldnn
    cudnn: Any = backends.cudnn
    cuda, attention = backends.cuda, backends.mha
    settings = [
        GlobalSetting(torch.get_default_dtype, torch.set_default_dtype, (torch.float32,)),
        GlobalSetting(cuda.flash_sdp_enabled, cuda.enable_flash_sdp, (True,)),
        GlobalSetting(cuda.math_sdp_enabled, cuda.enable_math_sdp, (True,)),
        GlobalSetting(attention.get_fastpath_enabled, attention.set_fastpath_enabled, (True,)),
        _wrap_attribute(mkldnn, "enabled", True),
        *_list_precision_settings("ieee", mkldnn.matmul, mkldnn.conv, mkldnn.rnn),
    ]
    if device != "cpu":
        settings += [
            *_list_precision_settings(
                "tf32" if precision == "tf32" else "ieee", cuda.matmul, cudnn.conv, cudnn.rnn
            ),
            GlobalSetting(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp, (True,)),
            _wrap_attribute(cudnn, "enabled", True),
            _wrap_attribute(cudnn, "benchmark", False),
            _wrap_attribute(cudnn, "deterministic", True),
        ]
    return settings


class SharedSettings:
    """Process-wide settings. Jobs in threads overlap, so the last to exit restores them."""

    def __init__(self) -> None:
        self._lock, self._user_count, self._undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def apply_settings(self, settings: list[GlobalSetting]) -> Iterator[None]:
        with self._lock:
            for setting in settings:
                _apply_setting(setting, self._undo)
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    self._undo.close()


shared_settings = SharedSettings()


@contextmanager
def configure_torch(
    device: str = "cpu", precision: str = "float32", threads: int = 1
) -> Iterator[None]:
    """Apply reproducible settings. One thread, the default, fixes the order of summation."""
    with ExitStack() as undo:
        undo.enter_context(
            shared_settings.apply_settings(_list_process_settings(device, precision))
        )
        _apply_setting(
            GlobalSetting(torch.get_num_threads, torch.set_num_threads, (threads,)), undo
        )
        _apply_setting(GlobalSetting(_flushes_subnormals, torch.set_flush_denormal, (False,)), undo)
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.autograd.set_detect_anomaly(False))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            undo.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":
            undo.enter_context(torch.device("cpu"))
        if device == "cpu":
            undo.enter_context(_get_thread_pools().limit(limits=threads, user_api="blas"))
        else:
            undo.enter_context(torch.cuda.device(device))
            # A separate stream lets jobs overlap, and CUDA graphs require one.
            undo.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


def _apply_setting(setting: GlobalSetting, undo: ExitStack) -> None:
    if (previous := setting.read()) not in setting.accepted:
        setting.write(setting.accepted[0])
        undo.callback(setting.write, previous)


def _flushes_subnormals() -> bool:
    """Detect flush-to-zero, for which torch has no getter, by Python's arithmetic."""
    return sys.float_info.min / 2 == 0


@cache
def _get_thread_pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()
