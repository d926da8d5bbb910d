import gc
import os
import tempfile
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Tests run side by side, and start ranks and workers of their own.
os.environ.setdefault('OMP_NUM_THREADS', '1')
os.environ['NO_ALBUMENTATIONS_UPDATE'] = '1'  # It would ask the network when it is imported.

settings.register_profile(
    'seeded',
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile('seeded')


@pytest.fixture(scope='session')
def real_data():
    """The folder of real data sets, which is not part of the project."""
    if not os.environ.get('MMBATCH_DATA'):
        pytest.skip('set MMBATCH_DATA to the folder of real test data')
    return Path(os.environ['MMBATCH_DATA']).resolve()


@pytest.fixture(scope='module', autouse=True)
def no_time_lost():
    """Takes the harness's shortcuts, and keeps the garbage collector off all that is imported."""
    import_module('tests.harness.shortcuts')
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_run_left_over():
    """A Runner leaves its message hub and scope behind as the process's current ones."""
    yield
    from mmengine import DefaultScope, MessageHub, MMLogger

    # Runs that start in one second would share a logger, and an earlier test's output stream.
    MMLogger._instance_dict.clear()
    MessageHub._instance_dict.clear()
    DefaultScope._instance_dict.clear()


@pytest.fixture(scope='session', autouse=True)
def cache_of_fixtures(tmp_path_factory):
    """Keeps what a module's fixtures build out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv('MMBATCH_CACHE_DIR', str(tmp_path_factory.mktemp('cache')))
        patch.delenv('MMBATCH_INDEX', raising=False)
        yield


@pytest.fixture(autouse=True)
def cache_dir(cache_of_fixtures):
    """The test's own cache folder, which starts empty."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv('MMBATCH_CACHE_DIR', folder)
        yield Path(folder)
