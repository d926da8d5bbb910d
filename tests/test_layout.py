"""What keeps the package easy to find one's way in, and safe from MMEngine's next release."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from mmengine import config, dataset, hooks, model, runner, structures

import mmbatch

PACKAGE = Path(mmbatch.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text('utf-8')
    for path in PACKAGE.rglob('*.py')
    if '.mim' not in path.parts
}
#: MMEngine's private names: their class, and the one module that touches them.
PRIVATE = [
    (
        runner.Runner,
        '_randomness_cfg _train_loop _train_dataloader _resume',
        'hosts/mmengine/runner.py',
    ),
    (runner.Runner, '_has_loaded _load_from', 'engine/checkpoint/manager.py'),
    (runner.Runner, '_log_env', 'report/dry_run.py'),
    (runner.EpochBasedTrainLoop, '_epoch _iter _max_epochs _max_iters', 'engine/loops/train.py'),
    (runner.IterBasedTrainLoop, '_decide_current_val_interval', 'engine/loops/train.py'),
    (
        hooks.CheckpointHook,
        '_save_checkpoint_with_step _save_best_checkpoint',
        'engine/checkpoint/hook.py',
    ),
    (structures.BaseDataElement, '_data_fields _metainfo_fields', 'hosts/mmengine/structures.py'),
    (model.ImgDataPreprocessor, '_channel_conversion', 'hosts/mmengine/preprocessors.py'),
    (model.BaseDataPreprocessor, '_non_blocking', 'hosts/mmengine/preprocessors.py'),
    (dataset.BaseDataset, '_rand_another', 'samplers/partners.py'),
    (dataset.BaseDataset, '_metainfo', 'datasets/image_folder.py'),
    (config.Config, '_get_cfg_path', 'hosts/mmengine/files.py'),
    (config.Config, '_format_python_code', 'engine/launch/config.py'),
    (config.DictAction, '_parse_int_float_bool _parse_iterable', 'cli/_config.py'),
]


def touched(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Constant):
            yield node.value
        elif isinstance(node, ast.ClassDef) and node.bases:
            yield from (part.name for part in node.body if isinstance(part, ast.FunctionDef))


TOUCHED = {name: set(touched(source)) for name, source in SOURCES.items()}


@pytest.mark.parametrize(
    ('owner', 'name', 'module'),
    [(owner, name, module) for owner, names, module in PRIVATE for name in names.split()],
)
def test_a_private_name_is_mmengines_and_is_touched_in_one_module(owner, name, module):
    assert re.search(rf'\b{name}\b', inspect.getsource(owner))
    assert [file for file, names in TOUCHED.items() if name in names] == [module]


def test_the_runner_keeps_its_rank_and_seed_where_an_inspection_sets_them():
    assert 'return self._rank' in inspect.getsource(runner.Runner.rank.fget)
    assert 'return self._seed' in inspect.getsource(runner.Runner.seed.fget)


def test_three_modules_read_the_call_stack_and_none_mocks():
    reading = re.compile(r'currentframe|_getframe|walk_tb|extract_tb|walk_stack|inspect\.stack')
    assert {name for name, source in SOURCES.items() if reading.search(source)} == {
        'hosts/call_stack.py',
        'engine/launch/config.py',
        'engine/launch/errors.py',
    }
    assert not [name for name, source in SOURCES.items() if 'unittest' in source]
