"""A device named ``npu`` whose tensors are computed on the host, by an accelerator's rules.

It changes the process for good, so ``test_devices.py`` runs this file in a process of its own.
It prints one line of JSON.
"""

import contextlib
import json
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from mmbatch.hosts.mmengine.checkpoints import move_step_counts_to_cpu
from mmbatch.models.cls_preprocessor import ClsDataPreprocessor
from mmbatch.ops.buffer_pool import CPU
from mmbatch.ops.device_check import OPERATIONS, check_device, tensor_factory
from mmbatch.ops.roi.align import choose_backend
from tests.device import work
from tests.ops import mock_torch_npu

aten = torch.ops.aten
READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}
AVOIDED = {aten.scatter_reduce, aten.scatter_reduce_}
TRANSFERS = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = dict(strides=host.stride(), storage_offset=host.storage_offset(), dtype=host.dtype)
        tensor = cls._make_wrapper_subclass(cls, host.shape, device='npu:0', **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Npu.run(func, args, kwargs or {})


class Npu(TorchDispatchMode):
    reading_allowed = True
    #: The pinned storages by their addresses, and the dtype of each copy from the host.
    pinned, copies = {}, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.run(func, args, kwargs or {})

    @classmethod
    def run(cls, func, args, kwargs):
        if func.overloadpacket is aten.is_pinned:
            return args[0].untyped_storage().data_ptr() in cls.pinned
        if kwargs.get('pin_memory'):
            storage = (made := func(*args, **kwargs | {'pin_memory': False})).untyped_storage()
            cls.pinned[storage.data_ptr()] = storage
            return made
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        ours = {id(tensor.host): tensor for tensor in tensors if isinstance(tensor, NpuTensor)}
        asked = kwargs.get('device')
        to_npu = bool(ours) if asked is None else asked.type == 'npu'
        if not (ours or to_npu):
            return func(*args, **kwargs)
        operator = func.overloadpacket
        if operator is aten.copy_:
            to_npu = isinstance(args[0], NpuTensor)
        if operator in TRANSFERS and to_npu and not isinstance(tensors[-1], NpuTensor):
            blocks = not (kwargs.get('non_blocking') or any(args[2:]))
            cls.check_copy(tensors[-1], kwargs.get('dtype') or args[0].dtype, blocks)
        masked = operator in INDEXING and any(t.dtype == torch.bool for t in tensors[1:])
        if not cls.reading_allowed and (operator in READS or masked or not to_npu):
            raise RuntimeError(f'{func} makes the host wait for the device')
        on_host = [t for t in tensors if t.ndim and not isinstance(t, NpuTensor)]
        if ours and on_host and operator not in TRANSFERS | INDEXING:
            raise RuntimeError(f'{func} got tensors of both the host and the device')
        if operator in AVOIDED:
            raise RuntimeError(f'{func} is to be avoided on this device')
        args, kwargs = tree_map(lambda x: x.host if isinstance(x, NpuTensor) else x, (args, kwargs))
        result = func(*args, **kwargs | ({'device': torch.device('cpu')} if asked else {}))

        def wrap(value):
            if not isinstance(value, torch.Tensor) or not to_npu:
                return value
            if value.dtype == torch.float64 or value.is_sparse:
                raise RuntimeError(f'{func} made a float64 or sparse tensor')
            return ours[id(value)] if id(value) in ours else NpuTensor(value)

        return tree_map(wrap, result)

    @classmethod
    def check_copy(cls, source, dtype, blocks):
        """torch_npu converts a source, or makes it contiguous, into pageable memory."""
        cls.copies.append(str(source.dtype).removeprefix('torch.'))
        if blocks and not cls.reading_allowed:
            raise RuntimeError('a blocking copy makes the host wait for the device')
        is_pinned = source.untyped_storage().data_ptr() in cls.pinned
        if not (blocks or is_pinned and source.is_contiguous() and source.dtype == dtype):
            raise RuntimeError('a copy that does not block would read pageable memory later')

    @classmethod
    @contextlib.contextmanager
    def no_reading(cls):
        cls.reading_allowed = False
        try:
            yield
        finally:
            cls.reading_allowed = True


def refusal(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)
    return 'none'


def preprocessing(device, form):
    prepare, batch = work.preprocessor(device), work.loaded_batch(form)
    Npu.copies.clear()
    with Npu.no_reading():
        result = prepare(batch, True)
    copies = list(Npu.copies)
    gap = work.received(result) - work.received(work.preprocessor(CPU)(batch, True))
    return dict(copies=copies, gap=gap.abs().max().item())


def step_count_after_a_resume(device, **options):
    weight = torch.ones(2, device=device)
    optimizer = torch.optim.AdamW([weight], **options)
    optimizer.state[weight]['step'] = torch.full((), 7.0, device=device)
    move_step_counts_to_cpu(optimizer)
    step = optimizer.state[weight]['step']
    return step.device.type, step.item()


def main():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend('npu')
    sys.modules['torch_npu'] = mock_torch_npu
    device, report = torch.device('npu:0'), {}
    with Npu():
        report['backend'] = choose_backend(device).backend
        report['pageable'] = refusal(lambda: torch.ones(1).to(device, non_blocking=True))
        with Npu.no_reading():
            for run in OPERATIONS.values():
                run(tensor_factory(device, torch.float16))
            report['reading'] = refusal(lambda: torch.ones(1, device=device).item())
        report['checks'] = check_device(device)
        for kind in ('maps', 'teacher'):
            mock_torch_npu.calls.clear()
            results = work.training_step(device, kind, Npu.no_reading)
            report[kind] = dict(
                gap=(results - work.training_step(CPU, kind)).abs().max().item(),
                calls=sorted(set(mock_torch_npu.calls)),
            )
        report |= {form: preprocessing(device, form) for form in work.FORMS}

        # As mixing in the workers hands a batch over, with its targets' classes last in memory.
        mixed = dict(inputs=work.loaded_batch('stacked')['inputs'], targets=torch.ones(5, 6, 7).mT)
        prepare = ClsDataPreprocessor().to(device)
        Npu.copies.clear()
        with Npu.no_reading():
            prepare(mixed, True)
        report['classifier'] = list(Npu.copies)

        report['steps'] = [step_count_after_a_resume(device, capturable=c) for c in (False, True)]

        torch.use_deterministic_algorithms(True)
        mock_torch_npu.calls.clear()
        OPERATIONS['token targets'](tensor_factory(device, torch.float32))
        report['deterministic'] = mock_torch_npu.calls
    print(json.dumps(report))


if __name__ == '__main__':
    main()
