"""An NPU whose tensors keep their values on the host, and process groups that are as harsh as NCCL and HCCL."""

import itertools
import sys
import types
from datetime import timedelta

import torch
import torch._dynamo  # Each forked rank would import it.
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

HAS_STAND_IN = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
CPU = torch.device("cpu")
PATIENCE = timedelta(seconds=20)
ND, FRACTAL_NZ = 2, 29
_tiled = {}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        with torch.inference_mode(host.is_inference()):
            layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
            tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device="npu:0", **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, _, arguments=(), keywords=None):
        return _compute(operator, arguments, keywords or {})

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def tolist(self):
        return self.host.tolist()

    def __repr__(self):
        return f"OnDevice({self.host})"


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operator, kinds, arguments=(), keywords=None):
        keywords = keywords or {}
        if OnDevice in kinds or DTensor in kinds:
            return NotImplemented
        if set(kinds) <= {torch.Tensor} and getattr(keywords.get("device"), "type", None) == "npu":
            return _compute(operator, arguments, keywords)
        return operator(*arguments, **keywords)


def _compute(operator, arguments, keywords):
    given = {}

    def unwrap(value):
        if isinstance(value, OnDevice):
            given[id(value.host)] = value
            return value.host
        if isinstance(value, torch.Tensor):
            may_cross = "copy" in str(operator) or "empty_like" in str(operator)
            assert value.dim() == 0 or may_cross, f"{operator} got tensors of two devices"
            given[id(value)] = value
        return CPU if isinstance(value, torch.device) else value

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        return given[id(value)] if id(value) in given and operator._schema.is_mutable else OnDevice(value)

    if operator is torch.ops.aten.view.dtype:
        assert format_of(arguments[0]) == ND, "the bytes of a tensor in a private format are not its elements"
    if operator is torch.ops.aten.to.dtype_layout or operator is torch.ops.aten.to.device:
        return operator.decompose(*arguments, **keywords)
    result = operator(*tree_map(unwrap, arguments), **tree_map(unwrap, keywords))
    return result if keywords.get("device") == CPU else tree_map(wrap, result)


def format_of(tensor):
    return FRACTAL_NZ if tensor.host.untyped_storage().data_ptr() in _tiled else ND


def tiled(tensor):
    """A copy on the device in a private format, as vllm-ascend keeps its weights."""
    copy = tensor.to("npu")
    _tiled[copy.host.untyped_storage().data_ptr()] = copy
    return copy


def attach_npu():
    """Gives this process the device `npu`, for good."""
    module = backend_registration._DummyBackendModule()
    for name in ("Stream", "Event", "stream", "current_stream", "synchronize", "set_device"):
        setattr(module, name, getattr(torch.cpu, name))
    module.get_amp_supported_dtype = lambda: [torch.bfloat16]
    module.get_rng_state = torch.get_rng_state
    module.set_rng_state = torch.set_rng_state
    module.manual_seed = torch.default_generator.manual_seed
    backend_registration._setup_privateuseone_for_python_backend("npu", module)
    sys.modules["torch_npu"] = types.SimpleNamespace(get_npu_format=format_of)
    stock = torch.tensor
    torch.tensor = lambda *given, device=CPU, **options: stock(*given, **options).to(device)
    torch.autograd.set_multithreading_enabled(False)
    torch.use_deterministic_algorithms(True)
    _Factories().__enter__()


def serve_npu(backend):
    """Makes Gloo's groups serve the device too: as `"gloo"` itself does, or as `"cpu:gloo,npu:hccl"` does.

    Gloo is given no device memory. HCCL runs a batch in lockstep, ignores tags and shuffles the messages to one peer.
    As under NCCL, a group's first use of it needs every rank.
    """
    groups = dist.ProcessGroup
    hccl, connected = object(), set()
    get_backend, send, receive = groups._get_backend, groups.send, groups.recv
    groups._device_types = property(lambda _: [CPU, torch.device("npu")])
    groups._get_backend = lambda group, on: hccl if on != CPU and backend == "hccl" else get_backend(group, CPU)

    def on_host(tensor):
        if tensor.is_cpu:
            return tensor
        assert backend == "hccl", "Gloo was given a device's address"
        assert format_of(tensor) == ND, "a tensor in a private format was sent"
        return tensor.host

    def single(stock):
        def call(group, tensors, *others):
            assert tensors[0].is_cpu, "Gloo was given a device's address, or HCCL a message outside a batch"
            return stock(group, tensors, *others)

        return call

    def collective(stock):
        def call(output, input, *others, group=None, **options):
            if not input.is_cpu:
                connected.add(group)
            return stock(tree_map(on_host, output), on_host(input), *others, group=group, **options)

        return call

    def fsdp2s_own(stock):
        """Gloo stages an all-gather by itself."""

        def unwrap(value):
            return value.host if isinstance(value, OnDevice) else value

        return lambda *given, **options: stock(*tree_map(unwrap, given), **tree_map(unwrap, options))

    def batch(operations):
        group = operations[0].group
        memory = {id(one): on_host(one.tensor) for one in operations}
        if group not in connected:
            connected.add(group)
            for peer in set(range(group.size())) - {group.rank()}:
                for work in [start(group, [torch.zeros(1)], peer, 1) for start in (send, receive)]:
                    _wait(work, "a rank is missing from the group's first batch")
        # One peer's sends change their order, and its receives do not.
        sends = [one for one in reversed(operations) if one.op is dist.isend]
        receives = [one for one in operations if one.op is dist.irecv]
        sends.sort(key=lambda one: (group.rank() - one.group_peer) % group.size())
        receives.sort(key=lambda one: (one.group_peer - group.rank()) % group.size())
        for pair in itertools.zip_longest(sends, receives):
            ends = [(start, one) for start, one in zip((send, receive), pair, strict=True) if one is not None]
            for work in [start(group, [memory[id(one)]], one.group_peer, 0) for start, one in ends]:
                _wait(work, "the batch is stuck in lockstep")
        return []

    groups.send, groups.recv = single(send), single(receive)
    dist.all_gather, dist.all_to_all_single = collective(dist.all_gather), collective(dist.all_to_all_single)
    dist.batch_isend_irecv = batch
    for name in {"all_gather_into_tensor", "all_gather_single"} & set(dir(dist)):
        setattr(dist, name, fsdp2s_own(getattr(dist, name)))


def _wait(work, problem):
    try:
        work.wait(PATIENCE)
    except RuntimeError as error:
        raise TimeoutError(problem) from error
