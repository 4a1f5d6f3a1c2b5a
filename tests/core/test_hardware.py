from types import SimpleNamespace

import pytest
import torch

from athena import AthenaError
from athena.core import hardware


def get_precision_settings():
    backends = torch.backends
    operators = (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul)
    legacy_flags = [backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()]
    return [operator.fp32_precision for operator in operators] + legacy_flags


@pytest.fixture
def reduced_matmul_precision():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


def test_use_precision_disables_tf32_and_restores_settings(reduced_matmul_precision):
    settings = get_precision_settings()
    with hardware.use_precision(torch.device("cuda"), use_bfloat16=False):
        assert get_precision_settings() == ["ieee", "ieee", "ieee", False, False, "highest"]
        with torch.backends.cudnn.flags(enabled=False):
            assert not torch.backends.cudnn.enabled
    assert get_precision_settings() == settings


def test_use_precision_overrides_cpu_autocast_and_matmul_precision(reduced_matmul_precision):
    with torch.autocast("cpu", torch.bfloat16), hardware.use_precision(torch.device("cpu"), use_bfloat16=False):
        assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"


@pytest.mark.parametrize(
    ("has_gpu", "has_mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_choose_device_prefers_accelerators(monkeypatch, has_gpu, has_mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    monkeypatch.setattr(torch, "empty", lambda _, device: SimpleNamespace(device=torch.device(device)))
    assert hardware.choose_device().type == expected


def test_choose_device_raises_for_unknown_device():
    with pytest.raises(AthenaError, match="'gpu' is not available"):
        hardware.choose_device("gpu")


@pytest.mark.parametrize(("free_gibibytes", "expected_gibibytes"), [(79, 32), (70, 32), (7, 2)])
def test_backward_memory_limit_follows_free_gpu_memory(monkeypatch, free_gibibytes, expected_gibibytes):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gibibytes * 2**30, 80 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    assert hardware.compute_backward_memory_limit(torch.device("cuda")) == expected_gibibytes * 2**30
