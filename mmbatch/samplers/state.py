"""Checks a stored plan against the present one."""

from collections.abc import Mapping
from typing import Any

from mmengine.dataset import DefaultSampler
from mmengine.dist import get_dist_info
from torch.utils.data import DistributedSampler

from mmbatch.errors import InputError
from mmbatch.plan.batches import PLAN_VERSION

#: A fingerprint's key, for plans whose global batches depend on the number of ranks.
RANKS = 'number of ranks'


def deals_out(sampler: Any) -> bool:
    """Whether another package's sampler gives rank r every W-th index of one order, from r on."""
    return type(sampler) in (DefaultSampler, DistributedSampler)


def ranks_of(sampler: Any) -> tuple[int, int]:
    """A sampler's rank and number of ranks, under MMEngine's or torch's names, else the group's."""
    rank, world_size = get_dist_info()
    world_size = getattr(sampler, 'world_size', getattr(sampler, 'num_replicas', world_size))
    return getattr(sampler, 'rank', rank), world_size


def check_version(state: Any) -> None:
    if not isinstance(state, Mapping) or 'version' not in state:
        raise InputError(f'This is not the state of an mmbatch plan: {state!r:.200}.')
    if state['version'] != PLAN_VERSION:
        raise InputError(
            f'The stored plan has version {state["version"]!r}, and this mmbatch reads version '
            f'{PLAN_VERSION}. Upgrade mmbatch.'
        )


def plan_changes(stored: Mapping[str, Any], present: Mapping[str, Any]) -> str:
    """What differs between two fingerprints, a line each. Empty if nothing does."""
    return '\n'.join(
        f'  {name}: was {stored.get(name)!r:.300}, is now {present.get(name)!r:.300}'
        for name in {**stored, **present}
        if stored.get(name) != present.get(name)
    )
