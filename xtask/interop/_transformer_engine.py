"""Transformer Engine's own modules and Adam, without its compiled kernels.

They cannot compute. But they register their parameters and entries, and load a state dict, as they do on a GPU.
"""

import enum
import importlib
import os
import sys
import types
from typing import Any
from unittest import mock

VERSION = "2.21.0"
TYPES = "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 kFloat4E2M1 kFloat8UE5M3"


class Absent(types.ModuleType):
    """A module that has every name."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, mock.MagicMock(name=name))
        return getattr(self, name)


def start() -> None:
    """Imports it, once it has been unpacked."""
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # It then looks for no library of CUDA.
    for name in ["transformer_engine_torch", "onnx", "onnx.defs", "onnxscript", "nvdlfw_inspect", "nvdlfw_inspect.api"]:
        sys.modules[name] = Absent(name)
    kernels = vars(sys.modules["transformer_engine_torch"])
    kernels["DType"] = enum.IntEnum("DType", TYPES)
    kernels["NVTE_Fused_Attn_Backend"] = enum.IntEnum("Backend", "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8")
    kernels["get_cudnn_version"] = lambda: 92800
    kernels["get_cublasLt_version"] = lambda: 130000
    importlib.import_module("transformer_engine")
    vars(sys.modules["transformer_engine.common"])["load_framework_extension"] = lambda _: None
    for name in [name for name in sys.modules if name.startswith("transformer_engine.pytorch")]:
        del sys.modules[name]
    importlib.import_module("transformer_engine.pytorch")
    base = vars(sys.modules["transformer_engine.pytorch.module.base"])["TransformerEngineBaseModule"]
    base.__init__ = mock.patch("torch.cuda.is_available", lambda: True)(base.__init__)
