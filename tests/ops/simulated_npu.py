"""A device named ``npu`` whose tensors are computed on the host, by an accelerator's rules.

It changes the process for good, so ``test_devices.py`` runs this file in a process of its own.
It prints one line of JSON.
"""

import contextlib
import json
import os
import sys
import tempfile
from datetime import timedelta
from types import SimpleNamespace

import mmengine.dist
import torch
from mmengine.optim import OptimWrapper
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from mmbatch.distributed import barrier
from mmbatch.engine.checkpoint import rank_state
from mmbatch.engine.checkpoint.divergence import DivergenceCheck
from mmbatch.engine.loops.preemption import Preemption
from mmbatch.hosts.mmengine.checkpoints import move_step_counts_to_cpu
from mmbatch.models.cls_preprocessor import ClsDataPreprocessor
from mmbatch.ops.buffer_pool import CPU
from mmbatch.ops.device_check import OPERATIONS, check_device, tensor_factory
from mmbatch.ops.devices import move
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

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Npu.run(func, args, kwargs or {})


class Npu(TorchDispatchMode):
    reading_allowed = True
    #: The pinned storages by their addresses, and the dtype of each copy from the host.
    pinned, copies = {}, []
    #: The collective calls, the operators that made the host wait, and the sizes of new tensors.
    collectives, waits, allocated = [], [], []
    #: The copies that torch has made on the host, each of which waits for all its threads.
    host_copies = []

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
        if func.namespace == 'c10d':
            cls.collectives.append(func.overloadpacket.__name__)
            return func(*tree_map(lambda x: x.host if isinstance(x, NpuTensor) else x, args))
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        ours = {id(tensor.host): tensor for tensor in tensors if isinstance(tensor, NpuTensor)}
        asked = kwargs.get('device')
        to_npu = bool(ours) if asked is None else asked.type == 'npu'
        if not (ours or to_npu):
            if func.overloadpacket in (aten.copy_, aten.cat, aten.stack):
                cls.host_copies.append(func.overloadpacket.__name__)
            return func(*args, **kwargs)
        operator = func.overloadpacket
        if operator is aten.copy_:
            to_npu = isinstance(args[0], NpuTensor)
        if operator in TRANSFERS and to_npu and not isinstance(tensors[-1], NpuTensor):
            blocks = not (kwargs.get('non_blocking') or any(args[2:]))
            cls.check_copy(tensors[-1], kwargs.get('dtype') or args[0].dtype, blocks)
        masked = operator in INDEXING and any(t.dtype == torch.bool for t in tensors[1:])
        if operator in READS or masked or not to_npu:
            cls.waits.append(operator.__name__)
            if not cls.reading_allowed:
                raise RuntimeError(f'{func} makes the host wait for the device')
        on_host = [t for t in tensors if t.ndim and not isinstance(t, NpuTensor)]
        if ours and on_host and operator not in TRANSFERS | INDEXING:
            raise RuntimeError(f'{func} got tensors of both the host and the device')
        if operator in AVOIDED:
            raise RuntimeError(f'{func} is to be avoided on this device')
        args, kwargs = tree_map(lambda x: x.host if isinstance(x, NpuTensor) else x, (args, kwargs))
        result = func(*args, **kwargs | ({'device': torch.device('cpu')} if asked else {}))

        old_memory = {tensor.host.untyped_storage().data_ptr() for tensor in ours.values()}

        def wrap(value):
            if not isinstance(value, torch.Tensor) or not to_npu:
                return value
            if value.dtype == torch.float64 or value.is_sparse:
                raise RuntimeError(f'{func} made a float64 or sparse tensor')
            if value.untyped_storage().data_ptr() not in old_memory:
                cls.allocated.append(value.nbytes)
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


@contextlib.contextmanager
def counted(report, name):
    keys = ('collectives', 'copies', 'host_copies', 'waits', 'allocated')
    lists = {key: getattr(Npu, key) for key in keys}
    for values in lists.values():
        values.clear()
    report[name] = {}
    yield report[name]
    report[name] |= {key: list(values) for key, values in lists.items()}


def on_two_ranks(device, report):
    """Vote and save in two processes, whose group passes for HCCL's."""
    folder = tempfile.TemporaryDirectory()
    rank = int(not (child := os.fork()))
    store = distributed.FileStore(f'{folder.name}/store', 2)
    timeout = timedelta(seconds=60)
    distributed.init_process_group('gloo', store=store, rank=rank, world_size=2, timeout=timeout)
    # MMEngine's function refuses to copy a subclass of Tensor into a Tensor.
    mmengine.dist.dist.cast_data_device = lambda data, device, out=None: (
        data.to(device) if out is None else out.copy_(data.to(device))
    )
    distributed.get_backend = lambda group=None: 'hccl'
    model = torch.nn.Sequential(torch.nn.Linear(1200, 1000), torch.nn.BatchNorm1d(1000))
    model[1].running_mean += rank
    model.to(device)
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, rank)
    wrapper = OptimWrapper(torch.optim.SGD(model.parameters(), 0.1), accumulative_counts=2)
    wrapper.initialize_count_status(model, 1, 4)
    runner = SimpleNamespace(model=model, optim_wrapper=wrapper, hooks=[], world_size=2)
    with counted(report, 'start'):
        barrier()
    with counted(report, 'vote') as found:
        (preemption := Preemption()).begin_step(rank == 1, False, True)
        found['result'] = preemption.end_step()
    for name, limit in (('save', 2**28), ('save of large gradients', 0)):
        rank_state.MAX_GRADIENT_BYTES = limit
        with counted(report, name) as found:
            DivergenceCheck().check(runner, 'iter_1.pth')
            states = map(rank_state.unpack_state, rank_state.gather_rank_states(runner))
            found['means'] = [{k: v.mean().item() for k, v in state.items()} for state in states]
    barrier()
    if rank:
        os._exit(0)
    os.waitpid(child, 0)


def detection(device, report):
    prepare, batch = work.detection_preprocessor(device), work.detection_batch()
    with counted(report, 'detection') as found, Npu.no_reading():
        result = prepare(batch, True)
    wanted = work.detection_preprocessor(CPU)(batch, True)
    found['gap'] = (
        (work.received_targets(result) - work.received_targets(wanted)).abs().max().item()
    )


def operators(device, report):
    for name, run in (work.CLASS_MASKS | work.MMCV_OPERATORS).items():
        if name != 'nms':  # How many boxes it keeps is known only after a wait.
            with counted(report, name):
                run(lambda tensor: move(tensor, device))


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
        on_two_ranks(device, report)
        detection(device, report)
        operators(device, report)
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
