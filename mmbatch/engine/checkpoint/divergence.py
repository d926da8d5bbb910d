"""Finds what has diverged, so that it is never saved."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from mmengine.runner import Runner
from torch import Tensor, nn

from mmbatch.engine.checkpoint.optimizers import (
    is_accumulating,
    moving_averages,
    optim_wrappers,
    own_share,
)
from mmbatch.hosts.mmengine.runner import unwrapped_model


@dataclass
class Divergence:
    """Tells a diverged tensor from one that is infinite by design, as an attention mask is."""

    _finite: set[str] = field(default_factory=set)
    _infinite: set[str] = field(default_factory=set)
    _undefined: set[str] = field(default_factory=set)

    def note_as_built(self, model: nn.Module) -> None:
        """Call before a checkpoint is loaded, whose NaNs are not by design."""
        for name, buffer in _floats(dict(model.named_buffers())):
            if not buffer.isfinite().all():
                (self._undefined if buffer.isnan().any() else self._infinite).add(name)

    def note_as_started(self, model: nn.Module) -> None:
        for name, tensor in _floats(model.state_dict()):
            if tensor.numel():
                (self._infinite if tensor.isinf().any() else self._finite).add(name)

    def find(self, runner: Runner) -> str | None:
        """The first of this rank's tensors that has diverged, in words."""
        model = unwrapped_model(runner)
        by_design, buffers = set(), dict(model.named_buffers(remove_duplicate=False))
        for name, tensor in _floats(model.state_dict()):
            if not tensor.isfinite().all():
                # A buffer that the first step makes has no start to compare with.
                is_new = name in buffers and name not in self._finite
                may_be_infinite = is_new or name in self._infinite
                if name not in self._undefined and (not may_be_infinite or tensor.isnan().any()):
                    return f"the model's {name}"
                by_design.add(name)
        # An average of infinities is NaN.
        by_design |= self._infinite | self._undefined
        for average in moving_averages(runner):
            for key, tensor in _floats(average.state_dict()):
                name = key.removeprefix('module.')
                if name not in by_design and not tensor.isfinite().all():
                    return f'the moving average of {name}'
        return _diverged_in_optimisers(runner, model)


def _diverged_in_optimisers(runner: Runner, model: nn.Module) -> str | None:
    wrappers = optim_wrappers(runner).values()
    for wrapper in wrappers:
        states = (own_share(wrapper) or wrapper.optimizer).state
        for name, parameter in model.named_parameters():
            for key, tensor in _floats(states.get(parameter, {})):
                if not tensor.isfinite().all():
                    return f"the optimiser's {key} of {name}"
    # A loss scaler skips the step that such a gradient belongs to.
    if is_accumulating(runner) and not any(hasattr(w, 'loss_scaler') for w in wrappers):
        for name, gradient in _floats({n: p.grad for n, p in model.named_parameters()}):
            if not gradient.isfinite().all():
                return f'the accumulated gradient of {name}'
    return None


def _floats(values: Mapping[str, object]) -> Iterator[tuple[str, Tensor]]:
    """The entries that can hold a NaN, in a form that every device can test."""
    for name, value in values.items():
        for item in value if isinstance(value, (list, tuple)) else [value]:
            if not isinstance(item, Tensor) or nn.parameter.is_lazy(item) or item.is_meta:
                continue
            if item.is_floating_point() or item.is_complex():
                dense = item.coalesce().values() if item.is_sparse else item
                yield name, dense.float() if dense.element_size() == 1 else dense
