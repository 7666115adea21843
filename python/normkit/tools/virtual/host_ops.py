"""Stands in for CANN's built-in operators: PyTorch's CPU kernels, run on the virtual NPU's own memory.

They replace torch_npu's kernels in the dispatcher, so autograd, torch.compile and graph capture all see
ordinary NPU operators.
"""

import ctypes
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
import torch_npu
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from normkit._torch_internals.eager import hidden_from_dynamo
from normkit.aclnn.npu import PLAIN_FORMATS
from normkit.tools.virtual.npu_formulas import FORMULAS, WIDER_THAN_CPU

# torch_npu's own kernels for these only allocate or describe memory, or end in an operator that is replaced.
_KEPT = {
    *("empty", "empty_strided", "empty_like", "empty_with_format", "unsafe_empty_with_format", "new_empty"),
    *("set_", "resize_", "resize_as_", "_unsafe_view", "_reshape_alias", "record_stream", "is_set_to"),
    *(
        "_to_copy",
        "to",
        "contiguous",
        "is_pinned",
        "pin_memory",
        "_pin_memory",
        "_has_compatible_shallow_copy_type",
    ),
    *("get_npu_format", "get_storage_size"),
}
# These may be given CPU tensors beside NPU ones.
_MIXING_DEVICES = {"copy_", "_copy_from", "_copy_from_and_resize", "index", "index_put_", "_index_put_impl_"}

_libraries: list[Any] = []
_captured_steps: list[Callable[[], None]] = []
_acl = ctypes.CDLL("libascendcl.so")
_replay_failure = ctypes.create_string_buffer(1024)


def _on_host(value: Any) -> Any:
    """A CPU tensor over the same memory. Like a device address, it does not keep that memory alive."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator) and value.device.type == "npu":
        offset = value.get_offset()
        value.set_offset(offset + 4)
        return torch.Generator().manual_seed(hash((value.initial_seed(), offset)) % 2**63)
    if not isinstance(value, Tensor) or value.device.type != "npu":
        return value
    # A lazy conjugate or negation is a flag of the tensor, not part of its memory.
    if value.is_conj():
        return _on_host(value.conj()).conj()
    if value.is_neg():
        return torch._neg_view(_on_host(torch._neg_view(value)))
    if int(torch_npu.get_npu_format(value)) not in PLAIN_FORMATS:
        raise NotImplementedError("the virtual NPU cannot compute on a tensor that has a private format")
    storage = value.untyped_storage()
    host = torch.empty(0, dtype=value.dtype, device="cpu")
    if value.numel() == 0:
        return host.new_empty(value.shape)
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), host.device, storage.nbytes())
    return host.set_(memory, value.storage_offset(), value.shape, value.stride())


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("meta")
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return None if isinstance(value, torch.Generator) else value


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)  # type: ignore[untyped-decorator]
def _replay(index: int) -> int | None:
    try:
        with torch.no_grad():
            _captured_steps[index]()
    except Exception as error:
        _replay_failure.value = f"a captured operator failed: {error}".encode()[:1023]
        return ctypes.addressof(_replay_failure)
    return None


def _device_of(op: Any, values: list[Any]) -> torch.device:
    tensors = [value for value in values if isinstance(value, Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.dim() > 0 or not tensor.is_cpu}
    if len(devices) > 1 and op.__name__.partition(".")[0] not in _MIXING_DEVICES:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {op} got {sorted(map(str, devices))}"
        )
    candidates = [*(value for value in values if isinstance(value, torch.device)), *devices]
    return next(device for device in candidates if device.type == "npu")


@hidden_from_dynamo
def _compute(op: Any, *args: Any, **kwargs: Any) -> Any:
    values = tree_leaves((args, kwargs))
    device = _device_of(op, values)
    torch_npu.npu._lazy_init()
    with torch_npu.npu.device(device):
        # Reading the stream waits for the task queue, so the kernels before this operator have run.
        stream = torch_npu.npu.current_stream().npu_stream
        capturing = torch_npu.npu.is_current_stream_capturing()
        # Nothing runs during a capture. An operator whose shapes depend on data fails here.
        given = tree_map(_on_meta if capturing else _on_host, (args, kwargs))
        results = op(*given[0], **given[1])

        originals = {id(stand_in): value for stand_in, value in zip(tree_leaves(given), values, strict=True)}
        for stand_in in tree_leaves(given):
            original = originals[id(stand_in)]
            if isinstance(stand_in, Tensor) and stand_in.shape != original.shape:
                # An empty `out=` argument, which the kernel has given a size and memory of its own.
                original.resize_(stand_in.shape)
                if not capturing:
                    _on_host(original).copy_(stand_in)
        result_device = kwargs.get("device") or device

        def allocate(result: Tensor) -> Tensor:
            if id(result) in originals:
                return originals[id(result)]  # type: ignore[no-any-return]
            return torch.empty_strided(
                result.shape, result.stride(), dtype=result.dtype, device=result_device
            )

        outputs = tree_map_only(Tensor, allocate, results)
        fresh = [
            _on_host(output) if isinstance(result, Tensor) and id(result) not in originals else None
            for result, output in zip(tree_leaves(results), tree_leaves(outputs), strict=True)
        ]

        def store(computed: Any) -> None:
            for target, result in zip(fresh, tree_leaves(computed), strict=True):
                if target is not None:
                    target.copy_(result)

        if not capturing:
            store(results)
            return outputs
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        _captured_steps.append(lambda: store(op(*host_args, **host_kwargs)))
        if _acl.ascsim_acl_submit(ctypes.c_void_p(stream), _replay, ctypes.c_int64(len(_captured_steps) - 1)):
            raise RuntimeError(f"the virtual NPU could not capture {op}")
        return outputs


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"the virtual NPU has no {name}: it is CANN's, and PyTorch has no CPU kernel for it"
    )


def _keep_plain(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A cast to another format, as `Module.to` asks for. The values are the same, and memory stays plain."""
    return tensor.clone()


def _attention(*args: Any, **kwargs: Any) -> Tensor:
    """PyTorch's own choice for an NPU tensor would be CANN's fused kernel."""
    query, key, value, *rest = args
    mask = rest[0] if rest else None
    if mask is not None and mask.dtype == torch.bool:
        rest[0] = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    output: Tensor = torch.ops.aten._scaled_dot_product_attention_math(query, key, value, *rest, **kwargs)[0]
    return output


def _kernels(name: str) -> dict[str, Callable[..., Any]]:
    """What replaces torch_npu's kernels for one operator, by dispatch key."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    namespace, _, full_name = name.partition("::")
    packet, _, overload = full_name.partition(".")
    on_npu = has("PrivateUse1") or has("AutogradPrivateUse1")
    if packet in _KEPT or not (on_npu or (namespace == "aten" and has("CPU"))):
        return {}
    if packet in ("npu_format_cast", "_npu_format_cast") and namespace == "npu":
        return {"PrivateUse1": _keep_plain}
    if namespace == "npu" and packet in FORMULAS:
        return {"PrivateUse1": partial(_compute, FORMULAS[packet])}
    if namespace == "npu":
        return {"PrivateUse1": partial(_refuse, f"torch_npu.{packet}")}
    # torch_npu registers a few kernels for operators that this version of torch does not define.
    op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
    if op is None or op.is_view or torch.Tag.inplace_view in op.tags:
        return {}
    if has("CompositeImplicitAutograd") and not has("CPU"):
        # torch_npu makes one kernel of some composite operators, with a backward that only it has.
        composite = partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
        kernel = _attention if packet == "scaled_dot_product_attention" else composite
        return {"PrivateUse1": kernel, "AutogradPrivateUse1": kernel}
    return {"PrivateUse1": partial(_compute, WIDER_THAN_CPU.get(full_name, op))}


def install() -> None:
    library_type: Any = torch.library.Library
    libraries = {namespace: library_type(namespace, "IMPL") for namespace in ("aten", "npu")}
    _libraries.extend(libraries.values())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        for name in torch._C._dispatch_get_all_op_names():
            if library := libraries.get(name.partition("::")[0]):
                for key, kernel in _kernels(name).items():
                    # What allow_override=True does, which torch 2.7 lacks.
                    torch.library._impls.discard(f"{name.replace('::', '/')}/{key}")
                    library.impl(name, kernel, key)
