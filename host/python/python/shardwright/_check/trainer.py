"""The row on the Hugging Face `Trainer`, which is imported only if it runs."""

import importlib.util
import tempfile
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

import shardwright.torch as sw
from shardwright._check import reference
from shardwright._check.findings import Findings
from shardwright._check.job import Job
from shardwright._check.model import build, tokens

_RATE = 0.5


class _Batches(IterableDataset[Tensor]):
    """Each sample is a whole leaf. A stream is not shuffled."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __iter__(self) -> Iterator[Tensor]:
        return (tokens(0, leaf) for leaf in range(self._count))


class _WithLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor) -> dict[str, Tensor]:
        return {"loss": self.model(input_ids)}


def missing_library(_: Job) -> str | None:
    for package in ("transformers", "accelerate"):
        if importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
    import transformers
    from packaging.version import Version

    if Version(transformers.__version__).release < (5, 27):
        return f"it needs transformers 5.27, and this is {transformers.__version__}"
    return None


def obstacle(job: Job) -> str | None:
    if job.device.type != "cpu" and job.ranks > 1 and job.backend == "gloo":
        return "Trainer needs a device for each rank, and the device's own back end"
    return None


def trainer(job: Job, findings: Findings) -> None:
    import transformers

    from shardwright.transformers import Trainer

    model = build(job.device, dropout=0.0)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            max_steps=1,
            optim="sgd",
            learning_rate=_RATE,
            lr_scheduler_type="constant",
            max_grad_norm=0.0,
            use_cpu=job.device.type == "cpu",
            remove_unused_columns=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        # Alone on a machine with several GPUs, it would use `DataParallel`.
        arguments._n_gpu = min(arguments.n_gpu, 1)
        ours = Trainer(
            model=_WithLoss(model),
            args=arguments,
            data_collator=lambda samples: {"input_ids": samples[0]},
            train_dataset=_Batches(job.leaves),
            leaves=job.leaves,
        )
        ours.remove_callback(transformers.PrinterCallback)
        ours.train()

    alone = build(job.device, dropout=0.0)
    gradients = reference.canonical_step(alone, job.device, job.leaves)
    for name, parameter in alone.named_parameters():
        parameter.grad = gradients[name].to(job.device)
    torch.optim.SGD(alone.parameters(), _RATE).step()
    findings.same("against one process", sw.full_tensors(model), alone.state_dict())
