"""Finds the state that Lightning has read from a checkpoint and not given to its loader.

Lightning hands the states out when it sets its loaders up. ``trainer.estimated_stepping_batches``
in ``configure_optimizers`` does that before the checkpoint's loop state is read, and it is not done
again. The resumed epoch would begin with its first batches once more, and lose its last.
"""

from collections.abc import Iterable
from typing import Any

from mmbatch.hosts.host import Host

HOST = Host('lightning', sharding_wrappers='_DatasetSamplerWrapper')
FIT_LOOP_MODULES = ('lightning.pytorch.loops.fit_loop', 'pytorch_lightning.loops.fit_loop')


def take_withheld_state(loader: object, fit_loops: Iterable[Any]) -> dict[str, Any] | None:
    """The state that the calling Lightning loop owes ``loader``, if any. It is given once."""
    for loop in fit_loops:
        states = getattr(loop, '_combined_loader_states_to_load', None)
        if states and loop.restarting:
            stateful = (
                one for one in loop._combined_loader.flattened if hasattr(one, 'state_dict')
            )
            for place, one in enumerate(stateful):
                if one is loader:
                    state, states[place] = states[place], None
                    return state
    return None
