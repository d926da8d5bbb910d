"""Runs a config from Python, as the commands do: ``train(load_config(path))``."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import master_only
from mmengine.hooks import logger_hook
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from mmbatch import compat
from mmbatch.context import use_runner
from mmbatch.engine.launch.checks import TRAINING_DATA, check_data, check_host, check_numbers
from mmbatch.engine.launch.config import load_config, use_source_names, work_dir_of
from mmbatch.engine.launch.data import apply_data, dataset_to_test
from mmbatch.engine.launch.data_key import KEY
from mmbatch.engine.launch.errors import explain_errors
from mmbatch.engine.launch.ranks import join_ranks
from mmbatch.engine.launch.script_options import apply_script_defaults
from mmbatch.errors import InputError
from mmbatch.hosts.mmdet import fix_ssd_heads
from mmbatch.hosts.mmengine.runner import set_test_dataset, unbuilt_train_configs
from mmbatch.hosts.private_names import require_private_names
from mmbatch.patching import replaced

__all__ = ['build_runner', 'evaluate', 'load_config', 'train', 'work_dir_of']


def train(cfg: Config) -> Runner:
    """Check a config and train its model, as ``mmbatch train`` does.

    Args:
        cfg: A config from ``load_config``. Set ``cfg.resume = True`` to resume the last checkpoint.

    Returns:
        The finished Runner. Its ``model`` is the trained model.

    Example:
        >>> from pathlib import Path
        >>> from mmbatch.demo.shapes import draw_shapes
        >>> from mmbatch.engine.launcher import load_config, train
        >>> for split in ('train', 'val'):
        ...     draw_shapes(Path('data/images', split), 'day', count=6)
        >>> cfg = load_config('mmbatch::token_labels/teacher.py', {'log_level': 'ERROR'})
        >>> backbone = dict(type='mmbatch.SmallCNN')
        >>> cfg.model.update(backbone=backbone, pretrained=False, num_classes=6)
        >>> cfg.train_dataloader.num_workers = cfg.val_dataloader.num_workers = 0
        >>> cfg.train_cfg.max_epochs = 2
        >>> train(cfg).epoch
        2
    """
    from mmbatch.engine.launch.run_checks import TrainChecks

    _require_keys(cfg, 'train', 'model', 'train_dataloader', 'train_cfg', 'optim_wrapper')
    check_host(cfg)
    if KEY not in cfg:  # Otherwise these paths are about to be replaced.
        check_data(cfg, *TRAINING_DATA)
    with explain_errors(), _owning_work_dir(cfg) as runner:
        runner.register_hook(TrainChecks())
        with use_runner(runner):
            runner.train()
    return runner


def evaluate(
    cfg: Config, allow_missing_weights: bool = False, *, tta: bool = False, dump: str | None = None
) -> dict[str, Any]:
    """Evaluate the checkpoint ``cfg.load_from`` on the test data, as ``mmbatch test`` does.

    Args:
        cfg: A config from ``load_config``, with ``test_dataloader`` and ``test_evaluator``.
        allow_missing_weights: Evaluate even if the checkpoint lacks some of the model's trainable
            weights, or has them in another shape. Default: ``False``.
        tta: Use test-time augmentation, as ``--tta`` does. Default: ``False``.
        dump: A ``.pkl`` file that gets the predictions. Default: ``None``.

    Returns:
        The value of each metric, by its name.

    Example:
        >>> from pathlib import Path
        >>> from mmbatch.demo.shapes import draw_shapes
        >>> from mmbatch.engine.launcher import evaluate, load_config
        >>> for split in ('train', 'val'):
        ...     draw_shapes(Path('data/images', split), 'day', count=6)
        >>> cfg = load_config('mmbatch::token_labels/teacher.py', {'log_level': 'ERROR'})
        >>> backbone = dict(type='mmbatch.SmallCNN')
        >>> cfg.model.update(backbone=backbone, pretrained=False, num_classes=6)
        >>> cfg.test_dataloader.num_workers = 0
        >>> 'accuracy/top1' in evaluate(cfg)
        True
    """
    from mmbatch.engine.launch.run_checks import EvaluationChecks
    from mmbatch.engine.launch.testing import DumpPredictions, TTAHook
    from mmbatch.engine.loops.loader import plan_evaluation

    _require_keys(cfg, 'test', 'model', 'test_dataloader', 'test_cfg', 'test_evaluator')
    check_host(cfg)
    if KEY not in cfg:
        check_data(cfg, 'test_dataloader', 'test_evaluator')
    tta_hook = TTAHook(cfg) if tta else None
    with explain_errors():
        runner = build_runner(cfg, trains=False)
        runner.register_hook(EvaluationChecks(allow_missing_weights))
        if tta_hook is not None:
            dataset = dataset_to_test(cfg) if KEY in cfg else cfg.test_dataloader.dataset
            set_test_dataset(runner, tta_hook.augment(dataset))
            runner.register_hook(tta_hook)
        if dump is not None:
            runner.register_hook(DumpPredictions(cfg, dump))
        # LoggerHook writes the metrics to one file from every rank, which can garble it.
        with use_runner(runner), replaced(logger_hook, 'dump', master_only(logger_hook.dump)):
            plan_evaluation(runner.test_loop)
            return runner.test()


def build_runner(cfg: Config, trains: bool = True) -> Runner:
    """Build the Runner of a config, and swap its stock parts for mmbatch's. Nothing is run.

    ``runner.cfg``, which is saved in the work folder and in each checkpoint, holds no swap.

    Args:
        cfg: A config from ``load_config``. Defaults such as ``work_dir`` are filled into it.
            If it was given ``data``, it is adapted to that.
        trains: Whether the Runner will train. If not, its train loop and train loader are neither
            checked nor swapped. Default: ``True``.

    Returns:
        The Runner. Call its ``train()`` or ``test()``.

    Example:
        >>> from mmbatch.engine.launcher import build_runner, load_config
        >>> cfg = load_config('mmbatch::token_labels/teacher.py', {'log_level': 'ERROR'})
        >>> backbone = dict(type='mmbatch.SmallCNN')
        >>> cfg.model.update(backbone=backbone, pretrained=False, num_classes=6)
        >>> type(build_runner(cfg).model).__name__
        'TokenLabelClassifier'
    """
    require_private_names('launching')
    from mmbatch.engine.checkpoint.hook import use_safe_checkpoint_hooks
    from mmbatch.engine.launch.cpu_runner import CpuRunner
    from mmbatch.engine.launch.swaps import swap_parts
    from mmbatch.evaluation.host_metrics import parse_only_on_rank_0
    from mmbatch.loading.indexed_datasets import use_index

    check_numbers(cfg)
    compat.apply()
    use_index()
    parse_only_on_rank_0()
    cfg.work_dir = str(work_dir_of(cfg))
    adapted = apply_data(cfg, trains=trains)
    use_source_names(cfg)
    apply_script_defaults(cfg)
    flexible = 'FlexibleRunner' in str(cfg.get('runner_type'))
    loop = cfg.get('train_cfg')
    if trains and loop and not {'type', 'by_epoch'} & loop.keys():
        raise InputError(f'train_cfg needs by_epoch=True or False, or a type, but is {dict(loop)}.')
    join_ranks(cfg)
    with _keeping_saved_config(cfg, trains):
        if 'runner_type' in cfg:
            runner = RUNNERS.build(cfg)
        else:
            runner = (CpuRunner if get_device() == 'cpu' else Runner).from_cfg(cfg)
    for paragraph in (*adapted.notes, *adapted.tables):
        runner.logger.info(paragraph)
    if KEY in cfg and cfg.get('test_dataloader'):
        set_test_dataset(runner, dataset_to_test(cfg))
    if not flexible:
        fix_ssd_heads(runner.model)
        swap_parts(runner, trains)
    elif trains:
        unbuilt_train_configs(runner)[0].pop('swap', None)  # Only mmbatch's loops take this option.
        runner.logger.info("FlexibleRunner keeps MMEngine's loop, so a resume is not exact.")
    if trains and isinstance(runner, Runner):
        # Don't wait for the train loop to do this. It may not be mmbatch's, and a script may load
        # its checkpoint, as Runner.val does, before the loop is built.
        use_safe_checkpoint_hooks(runner)
    return runner


@contextmanager
def _owning_work_dir(cfg: Config) -> Iterator[Runner]:
    """Build a Runner to train, whose work folder is locked from before it writes there."""
    from mmbatch.engine.checkpoint.folders import explain_deleted_work_dir, lock_work_dir
    from mmbatch.engine.checkpoint.hook import use_safe_checkpoint_hooks
    from mmbatch.engine.checkpoint.manager import forget_last_checkpoint

    locks, setup_env = [], Runner.setup_env

    def setup_env_and_lock(runner: Runner, env_cfg: dict[str, object]) -> None:
        setup_env(runner, env_cfg)  # This joins the ranks, so that all of them can be refused.
        locks.append(lock_work_dir(runner.work_dir))

    with ExitStack() as on_exit:
        on_exit.callback(locks.clear)
        with replaced(Runner, 'setup_env', setup_env_and_lock):
            runner = build_runner(cfg)
        if isinstance(runner, Runner):
            on_exit.enter_context(use_safe_checkpoint_hooks(runner).manager.running(runner))
        else:  # FlexibleRunner joins the ranks in its own way.
            locks.append(lock_work_dir(runner.work_dir))
            if not cfg.get('resume') and runner.rank == 0:
                forget_last_checkpoint(runner)
        # The manager knows a refusal by its type, so errors are explained before they reach it.
        with explain_errors(), explain_deleted_work_dir(runner):
            yield runner


def _keeping_saved_config(cfg: Config, trains: bool) -> AbstractContextManager[object]:
    """Stop a test, which may have other data or options, from replacing its run's saved config."""
    if trains or not Path(cfg.work_dir, Path(cfg.filename or '').name).is_file():
        return nullcontext()
    return replaced(Runner, 'dump_config', lambda runner: None)


def _require_keys(cfg: Config, purpose: str, *keys: str) -> None:
    if missing := [key for key in keys if cfg.get(key) is None]:
        raise InputError(f'To {purpose}, the config {cfg.filename} must set {", ".join(missing)}.')
