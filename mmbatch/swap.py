"""Importing this module makes ``Runner.from_cfg`` apply the same swaps as ``mmbatch train``.

To use it with a host's own ``tools/train.py``, name it in the config's ``custom_imports``.
"""

from contextlib import nullcontext

from mmengine.config import Config
from mmengine.runner import Runner

from mmbatch import compat
from mmbatch.engine.launch.swaps import swap_parts
from mmbatch.evaluation.host_metrics import parse_only_on_rank_0
from mmbatch.hosts.private_names import require_private_names
from mmbatch.loading.indexed_datasets import use_index
from mmbatch.patching import replaced
from mmbatch.storage.folder_lock import is_locked

_stock_from_cfg = vars(Runner)['from_cfg'].__func__


def _from_cfg(cls: type[Runner], cfg: Config) -> Runner:
    # Only Runner.train can refuse a second job, as a test may use the folder of a live run.
    is_taken = is_locked(cfg.get('work_dir') or '')
    with replaced(Runner, 'dump_config', lambda runner: None) if is_taken else nullcontext():
        runner = _stock_from_cfg(cls, cfg)
    swap_parts(runner)
    return runner


require_private_names('launching')
compat.apply()
use_index()
parse_only_on_rank_0()
Runner.from_cfg = classmethod(_from_cfg)  # type: ignore[assignment, method-assign]
