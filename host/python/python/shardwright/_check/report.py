"""What the report says about the job. It names no machine, address, user or folder."""

import contextlib
import getpass
import importlib.metadata
import os
import platform
import re
import socket
from typing import Any

import torch

import shardwright
from shardwright._check.job import Job
from shardwright.torch._hazards import settings

FORMAT = "shardwright-check"
_PACKAGES = ("torch_npu", "transformers", "accelerate")
# Only these are read. Others of the same families hold addresses and paths.
_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "FLASH_ATTENTION_DETERMINISTIC",
    "HCCL_ALGO",
    "HCCL_BUFFSIZE",
    "HCCL_DETERMINISTIC",
    "HCCL_OP_EXPANSION_MODE",
    "HCCL_OP_RETRY_ENABLE",
    "INF_NAN_MODE_ENABLE",
    "MKL_CBWR",
    "NCCL_ALGO",
    "NCCL_IB_DISABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_PROTO",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)
_PRIVATE = re.compile(
    r"""(?<![\w.])/[^\s'",:)]+              # a path
    | \b\d{1,3}(?:\.\d{1,3}){3}\b           # IPv4
    | (?<![\w:])(?=[\da-f:]*\d)(?:[\da-f]{0,4}:){2,7}[\da-f]{1,4}\b  # IPv6
    | \b[a-z][\w.-]*(?<!\.py)(?<!\.cc)(?<!pp)(?<!\.cu)(?<!\.h)(?=:\d{4,5}\b|<\d+>)  # a host before its port
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LONGEST_DETAIL = 1000


def describe(job: Job) -> dict[str, Any]:
    """This rank's software, device and settings."""
    versions = {"shardwright": shardwright.__version__, "python": platform.python_version()}
    versions["torch"] = str(torch.__version__)
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    if job.device.type == "cuda":
        versions["cuda"] = str(torch.version.cuda or torch.version.hip)
        versions["cudnn"] = str(torch.backends.cudnn.version())
        if torch.distributed.is_nccl_available():
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return {
        "versions": versions,
        "system": f"{platform.system()} {platform.machine()}",
        "settings": {"deterministic": str(torch.are_deterministic_algorithms_enabled())} | settings(job.device),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def scrubbed(text: str) -> str:
    """An error's words on one line, without what they say about the site."""
    text = _PRIVATE.sub("…", " ".join(text.split()))
    names = [socket.gethostname(), socket.gethostname().partition(".")[0], os.environ.get("MASTER_ADDR", "")]
    with contextlib.suppress(KeyError, OSError):
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"\b{re.escape(name)}\b", "…", text)
    return text[:_LONGEST_DETAIL]
