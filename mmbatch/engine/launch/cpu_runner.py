"""Distributed training on the CPU, which MMEngine's Runner and torch's SyncBatchNorm lack."""

from functools import reduce

import torch
from mmengine.config import ConfigDict
from mmengine.model import convert_sync_batchnorm
from mmengine.runner import Runner
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from mmbatch.patching import replaced


class CpuRunner(Runner):
    """Runner that can wrap its model for several CPU processes."""

    def wrap_model(self, model_wrapper_cfg: ConfigDict | None, model: nn.Module) -> nn.Module:
        if not self.distributed:
            return super().wrap_model(model_wrapper_cfg, model)
        if self.cfg.get('sync_bn') is not None:
            model = convert_sync_batchnorm(model)
        for module in model.modules():
            # A config's SyncBN is MMEngine's subclass of torch's class.
            if type(module).forward is nn.SyncBatchNorm.forward:
                module.__class__ = CpuSyncBatchNorm  # type: ignore[assignment]
        unused = self.cfg.get('find_unused_parameters', False)
        options = model_wrapper_cfg or {
            'broadcast_buffers': False,
            'find_unused_parameters': unused,
        }
        # Hide sync_bn, or MMEngine would convert the layers to the class that refuses the CPU.
        with replaced(self, 'cfg', {**self.cfg, 'sync_bn': None}):
            wrapped = super().wrap_model({**options, 'device_ids': None}, model)
        if isinstance(wrapped, DistributedDataParallel) and self.world_size > 2:
            wrapped.register_comm_hook(None, _mean_in_rank_order)
        return wrapped


def _mean_in_rank_order(_: object, bucket: distributed.GradBucket) -> torch.futures.Future[Tensor]:
    """Average gradients by adding them in the order of the ranks.

    gloo's order of summing depends on a gradient's position in its bucket. DDP rearranges the
    buckets after a process's first step, so a resumed run would round differently.
    """
    parts = [torch.empty_like(bucket.buffer()) for _ in range(distributed.get_world_size())]
    gathered = distributed.all_gather(parts, bucket.buffer(), async_op=True).get_future()

    def mean(done: torch.futures.Future[list[Tensor]]) -> Tensor:
        done.wait()
        return reduce(torch.add, parts) / len(parts)

    return gathered.then(mean)


class CpuSyncBatchNorm(_BatchNorm):
    """``nn.SyncBatchNorm`` for the CPU. torch's class runs only on accelerators."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def _check_input_dim(self, inputs: Tensor) -> None:
        """Accept any shape (N, C, ...)."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return super().forward(inputs)
        values = inputs.transpose(0, 1).flatten(1).double()
        count = values.new_full(values.shape[:1], values.shape[1])
        sums = torch.stack([values.sum(1), values.square().sum(1), count])
        total, squares, count = _SumOverRanks.apply(sums)
        mean = total / count
        variance = squares / count - mean.square()
        if self.track_running_stats:
            self._update_running_stats(mean.detach(), (variance * count / (count - 1)).detach())
        scale = (variance + self.eps).rsqrt() * (self.weight if self.affine else 1)
        shift = (0 if self.bias is None else self.bias) - mean * scale
        shape = (-1,) + (1,) * (inputs.dim() - 2)
        return inputs * scale.to(inputs).view(shape) + shift.to(inputs).view(shape)

    def _update_running_stats(self, mean: Tensor, variance: Tensor) -> None:
        self.num_batches_tracked += 1
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean), weight)
        self.running_var.lerp_(variance.to(self.running_var), weight)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: object, *grads: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, grads[0])
