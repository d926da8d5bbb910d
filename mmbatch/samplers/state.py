"""Compares a stored plan with the present one."""

from collections.abc import Mapping

from mmbatch.errors import InputError
from mmbatch.plan.batches import PLAN_VERSION

#: Named plain values. If the same seed would give other batches, at least one of them changes.
Fingerprint = dict[str, object]
#: A fingerprint's key, for plans whose global batches depend on the number of ranks.
RANKS = 'number of ranks'
#: A fingerprint's key for every sample's file name and labels. A stored one may lack it.
SAMPLES = 'samples and labels'


def check_version(state: object) -> None:
    if not isinstance(state, Mapping) or 'version' not in state:
        raise InputError(f'This is not the state of an mmbatch plan: {state!r:.200}.')
    if state['version'] != PLAN_VERSION:
        raise InputError(
            f'The stored plan has version {state["version"]!r}, and this mmbatch reads version '
            f'{PLAN_VERSION}. Upgrade mmbatch if a newer release saved it.'
        )


def plan_changes(stored: Fingerprint, present: Fingerprint) -> str:
    """Return one line for each difference between two fingerprints."""
    return '\n'.join(
        f'  {name}: was {stored.get(name)!r:.300}, is now {present.get(name)!r:.300}'
        for name in {**stored, **present}
        if stored.get(name) != present.get(name) and (name != SAMPLES or name in stored)
    )


def refuse_changes(changes: str, epoch: int) -> None:
    if changes:
        raise InputError(
            f'The plan differs from the one whose state this is:\n{changes}\nTo start the new '
            f'plan from the next epoch, call set_epoch({epoch + 1}) in place of load_state_dict.'
        )
