"""What mmbatch knows about Lightning."""

import sys
from itertools import islice
from typing import Any

from mmbatch.context import call_stack_module
from mmbatch.hosts.host import Host
from mmbatch.hosts.private_names import require_private_names

HOST = Host('lightning', sharding_wrappers='_DatasetSamplerWrapper')
FIT_LOOP_MODULES = ('lightning.pytorch.loops.fit_loop', 'pytorch_lightning.loops.fit_loop')


def take_undelivered_state(loader: object) -> tuple[dict[str, Any] | None, bool]:
    """Return the state that Lightning has read from a checkpoint but not given to ``loader``.

    Lightning gives out the states when it sets its loaders up. A module that reads
    ``trainer.estimated_stepping_batches`` in ``configure_optimizers`` triggers that before the
    checkpoint's loop state is read, and Lightning doesn't do it again. The resumed epoch would then
    repeat its first batches and lose its last ones. From the end of an epoch, it never gives them
    out. Each state is returned only once.

    Returns:
        The state or None, and whether Lightning meant to give it out.
    """
    if sys.modules.keys().isdisjoint(FIT_LOOP_MODULES):
        return None, False
    for loop in call_stack_module().callers(*FIT_LOOP_MODULES):
        if loop.restarting:
            require_private_names('Lightning', loop)
        if states := getattr(loop, '_combined_loader_states_to_load', None):
            loaders = (one for one in loop._combined_loader.flattened if hasattr(one, 'state_dict'))
            for index, one in enumerate(islice(loaders, len(states))):
                if one is loader:
                    state, states[index] = states[index], None
                    return state, loop.restarting
    return None, False
