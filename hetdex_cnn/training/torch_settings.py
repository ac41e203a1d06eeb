"""Training under torch's usual settings, whatever the calling script has set, and leaving the script's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from hetdex_cnn.model.on_torch import torch_threads
from hetdex_cnn.util.threads import one_blas_thread


@contextlib.contextmanager
def usual_settings(device: torch.device) -> Iterator[None]:
    """float32 tensors, made on the CPU, with gradients and without autocast."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in {"cpu", device.type}:
            if torch.amp.is_autocast_available(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":  # only then, as this context slows every operation
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.are_deterministic_algorithms_enabled():  # with it, cuBLAS needs an environment variable
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            stack.callback(torch.use_deterministic_algorithms, True, warn_only=warn_only)
            torch.use_deterministic_algorithms(False)
        yield


@contextlib.contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """One thread and arithmetic that repeats. The caller's random numbers come back afterwards."""
    gpus = range(torch.cuda.device_count()) if device.type == "cuda" else []
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_threads(1))
        stack.enter_context(one_blas_thread())
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        if gpus:
            exact = {"benchmark": False, "deterministic": True, "allow_tf32": False}
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, **exact))
        yield
