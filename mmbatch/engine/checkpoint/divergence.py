"""Refuses to save a run whose weights or optimiser state are no longer finite."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from mmengine import dist
from mmengine.runner import Runner
from torch import Tensor, nn

from mmbatch.engine.checkpoint.optimizers import (
    ema_models,
    is_accumulating,
    optim_wrappers,
    zero_shard,
)
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.runner import unwrapped_model


@dataclass
class DivergenceCheck:
    """Tells a diverged tensor from one that is infinite by design, as an attention mask is."""

    _finite: set[str] = field(default_factory=set)
    _infinite: set[str] = field(default_factory=set)
    _nan: set[str] = field(default_factory=set)

    def record_built(self, model: nn.Module) -> None:
        """Record the buffers that are not finite by design. Call before a checkpoint is loaded."""
        for name, buffer in _float_tensors(dict(model.named_buffers())):
            if not buffer.isfinite().all():
                (self._nan if buffer.isnan().any() else self._infinite).add(name)

    def record_started(self, model: nn.Module) -> None:
        """Record which tensors are infinite when training begins."""
        for name, tensor in _float_tensors(model.state_dict()):
            if tensor.numel():
                (self._infinite if tensor.isinf().any() else self._finite).add(name)

    def check(self, runner: Runner, filename: str) -> None:
        """Raise an error on all ranks if any rank has diverged. All ranks must call this."""
        for rank, tensor_name in enumerate(dist.all_gather_object(self._find(runner))):
            if tensor_name is not None:
                where = f' on rank {rank}' * (runner.world_size > 1)
                raise InputError(
                    f'The run has diverged: {tensor_name} is not finite{where}. So {filename} is '
                    'not saved, and the earlier checkpoints are kept. Check the data, or lower the '
                    'learning rate or set optim_wrapper.clip_grad, and go on with --resume.'
                )

    def _find(self, runner: Runner) -> str | None:
        """Describe the first of this rank's tensors that has diverged, if there is one."""
        model = unwrapped_model(runner)
        by_design, buffers = set(), dict(model.named_buffers(remove_duplicate=False))
        for name, tensor in _float_tensors(model.state_dict()):
            if not tensor.isfinite().all():
                # A buffer that the first step creates has no earlier value to compare with.
                is_new = name in buffers and name not in self._finite
                may_be_infinite = is_new or name in self._infinite
                if name not in self._nan and (not may_be_infinite or tensor.isnan().any()):
                    return f"the model's {name}"
                by_design.add(name)
        # An average of infinities is NaN.
        by_design |= self._infinite | self._nan
        for average in ema_models(runner):
            for key, tensor in _float_tensors(average.state_dict()):
                name = key.removeprefix('module.')
                if name not in by_design and not tensor.isfinite().all():
                    return f'the moving average of {name}'
        return _find_in_optimizers(runner, model)


def _find_in_optimizers(runner: Runner, model: nn.Module) -> str | None:
    wrappers = optim_wrappers(runner).values()
    for wrapper in wrappers:
        states = (zero_shard(wrapper) or wrapper.optimizer).state
        for name, parameter in model.named_parameters():
            for key, tensor in _float_tensors(states.get(parameter, {})):
                if not tensor.isfinite().all():
                    return f"the optimiser's {key} of {name}"
    # A loss scaler skips the step that such a gradient belongs to.
    if is_accumulating(runner) and not any(hasattr(w, 'loss_scaler') for w in wrappers):
        for name, gradient in _float_tensors({n: p.grad for n, p in model.named_parameters()}):
            if not gradient.isfinite().all():
                return f'the accumulated gradient of {name}'
    return None


def _float_tensors(values: Mapping[str, object]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that can hold a NaN, in a form that every device can test."""
    for name, value in values.items():
        for item in value if isinstance(value, (list, tuple)) else [value]:
            if not isinstance(item, Tensor) or nn.parameter.is_lazy(item) or item.is_meta:
                continue
            if item.is_floating_point() or item.is_complex():
                dense = item.coalesce().values() if item.is_sparse else item
                yield name, dense.float() if dense.element_size() == 1 else dense
