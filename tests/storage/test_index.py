import copy
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as strategies

from mmbatch.errors import InputError
from mmbatch.storage import cache_folder, index
from mmbatch.storage.array_file import MappedArray
from mmbatch.storage.index import cached_value, load_or_build

FORK = multiprocessing.get_context('fork')


def numbers():
    return {'numbers': np.arange(1000), 'text': b'abc'}


def never():
    raise AssertionError('It was built again.')


def entries(folder):
    return sorted(folder.glob('index/*.index'))


def test_any_array_comes_back_equal_and_read_only():
    shapes = strategies.array_shapes(min_dims=0, min_side=0)

    @given(strategies.arrays(strategies.nested_dtypes(max_leaves=3), shapes))
    def check(array):
        key = array.dtype.descr, array.shape, array.tobytes()
        load_or_build(key, lambda: {'first': b'x', 'array': array.T})
        stored = load_or_build(key, never).arrays['array']
        assert (stored.dtype, stored.shape) == (array.dtype, array.T.shape)
        assert stored.tobytes() == array.T.tobytes() and not stored.flags.writeable

    check()


@pytest.mark.parametrize('settled_ns', [0, 10**12])
def test_an_edit_that_keeps_the_size_and_time_is_noticed(settled_ns, tmp_path, monkeypatch):
    monkeypatch.setattr(index, 'SETTLED_NS', settled_ns)
    monkeypatch.setattr(index, '_LARGE_BYTES', 0)
    file = tmp_path / 'labels.txt'
    file.write_text('cat')
    before = file.stat()
    assert cached_value('text', file.read_text, [file]) == 'cat'
    assert cached_value('text', never, [file]) == 'cat'
    time.sleep(0.02)  # A file's times advance only with the kernel's ticks.
    file.write_text('dog')
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached_value('text', file.read_text, [file]) == 'dog'


def test_a_file_that_is_rewritten_during_the_build_is_not_indexed(tmp_path, cache_dir):
    file = tmp_path / 'labels.txt'
    file.write_text('cat dog')

    def read_half():
        time.sleep(0.02)  # A file's times advance only with the kernel's ticks.
        file.write_text('cat')
        half = file.read_text()
        file.write_text('cat dog')
        return half

    assert cached_value('text', read_half, [file]) == 'cat' and not entries(cache_dir)


def test_another_release_of_mmbatch_builds_its_own_entry(monkeypatch):
    assert cached_value('key', lambda: 1) == 1
    monkeypatch.setattr(index, '_CODE', 'other')
    assert cached_value('key', lambda: 2) == 2


def test_of_processes_that_start_at_once_one_builds(tmp_path):
    barrier = FORK.Barrier(4)

    def build():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(0.3)
        return numbers()

    def run():
        barrier.wait()
        assert load_or_build('key', build).arrays['numbers'].sum() == 499_500

    processes = [FORK.Process(target=run) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 4
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize('fate', ['killed', 'killed while writing', 'failed', 'stopped'])
def test_a_waiting_process_builds_if_the_builder_cannot(fate, monkeypatch):
    started = FORK.Event()

    def write_half(file, arrays):
        file.write(b'{"numbers": ["<i8", [1000]]}\n')
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    def build():
        started.set()
        time.sleep(0.2)
        if fate == 'failed':
            raise SystemExit(1)
        if fate != 'killed while writing':
            os.kill(os.getpid(), signal.SIGKILL if fate == 'killed' else signal.SIGSTOP)
        index.write_arrays = write_half
        return numbers()

    if fate == 'stopped':
        monkeypatch.setattr(index, '_QUIET_SECONDS', 0.1)
        monkeypatch.setattr(index, '_WAIT_SECONDS', 0.3)
    builder = FORK.Process(target=load_or_build, args=('key', build))
    builder.start()
    try:
        assert started.wait(60)
        assert load_or_build('key', numbers).arrays['numbers'].sum() == 499_500
        assert load_or_build('key', never).arrays['text'].tobytes() == b'abc'
    finally:
        builder.kill()
        builder.join()


@pytest.mark.parametrize('size', [0, 10, 200, -1])
def test_a_file_that_was_cut_short_is_built_again(size, cache_dir):
    load_or_build('key', numbers)
    (file,) = entries(cache_dir)
    file.write_bytes(file.read_bytes()[:size])
    assert load_or_build('key', numbers).arrays['text'].tobytes() == b'abc'
    load_or_build('key', never)


def test_a_spawned_process_shares_an_entry_that_was_deleted(cache_dir):
    arrays = load_or_build('key', numbers).arrays
    shutil.rmtree(cache_dir / 'index')
    check = 'assert numbers.origin[0] is text.origin[0] and numbers.sum() == 499_500'
    child = multiprocessing.get_context('spawn').Process(target=exec, args=(check, arrays))
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_many_entries_leave_room_for_other_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    free = [os.open(os.devnull, os.O_RDONLY) for _ in range(12)]
    for descriptor in free:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(free), limits[1]))
    try:
        kept = [load_or_build(key, numbers).arrays['numbers'] for key in range(8)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert set(map(type, kept)) == {MappedArray}


def test_a_mapped_array_acts_as_a_plain_one():
    array = load_or_build('key', numbers).arrays['numbers']
    assert type(array) is MappedArray and copy.deepcopy(array) is array
    assert type(array[:3]) is type(array + 1) is np.ndarray and type(array.sum()) is np.int64
    for kept in (array, array.copy()):
        assert b'mmbatch' not in (stored := pickle.dumps(kept))
        assert pickle.loads(stored).tolist() == list(range(1000))


@pytest.mark.parametrize('fault', ['read-only', 'full', 'nearly full', 'not ours'])
def test_the_run_goes_on_without_a_usable_folder(fault, cache_dir, monkeypatch, capsys):
    def refuse(*args, **options):
        raise OSError(*{'read-only': (30, 'Read-only file system')}.get(fault, (28, 'No space')))

    if fault == 'read-only':  # Modes don't stop root.
        monkeypatch.setattr(Path, 'mkdir', refuse)
    elif fault == 'full':
        monkeypatch.setattr(index, 'write_arrays', refuse)
    elif fault == 'nearly full':
        usage = shutil.disk_usage(cache_dir)._replace(free=10_000)
        monkeypatch.setattr(shutil, 'disk_usage', lambda path: usage)
    else:
        monkeypatch.setattr(os, 'geteuid', lambda: 54321)
    for _ in range(2):
        assert load_or_build('key', numbers).arrays['numbers'].sum() == 499_500
    assert not [file for file in cache_dir.glob('index/*') if file.suffix != '.lock']
    assert capsys.readouterr().out.count('Set MMBATCH_CACHE_DIR') == 1


def test_a_file_that_others_could_have_written_is_not_read(cache_dir):
    cached_value('key', lambda: 1)
    entries(cache_dir)[0].chmod(0o666)
    (cache_dir / 'index').chmod(0o777)
    assert cached_value('key', lambda: 2) == 2
    assert not (cache_dir / 'index').stat().st_mode & 0o077
    assert not entries(cache_dir)[0].stat().st_mode & 0o077


def test_the_least_recently_used_entries_make_room(cache_dir, monkeypatch):
    monkeypatch.setattr(index, 'MAX_BYTES', 3_500_000)
    (cache_dir / 'index').mkdir()
    for name in ('left.index.0123', 'notes.txt'):
        (cache_dir / 'index' / name).touch()
        os.utime(cache_dir / 'index' / name, (0, 0))
    for key in 'abcad':
        load_or_build(key, lambda: {'bytes': bytes(10**6)})
        time.sleep(0.02)
    for key in 'cad':
        load_or_build(key, never)
    assert len(entries(cache_dir)) == 3 and (cache_dir / 'index/notes.txt').exists()
    assert not (cache_dir / 'index/left.index.0123').exists()


def test_a_file_on_nfs_is_mapped_through_a_local_copy(tmp_path, monkeypatch):
    home, mounts = tmp_path / 'my home', tmp_path / 'mounts'
    mounts.write_text(f'/dev/sda / ext4 rw\nserver:/home {tmp_path}/my\\040home nfs4 rw\n')
    monkeypatch.setattr(cache_folder, '_MOUNTS', mounts)
    monkeypatch.setenv('MMBATCH_CACHE_DIR', str(home))
    for machine, build in (('first', numbers), ('second', never)):
        monkeypatch.setattr(index, 'temporary_folder', lambda name=machine: tmp_path / name)
        array = load_or_build('key', build).arrays['numbers']
    entries(home)[0].write_bytes(b'')  # As on NFS after another machine deletes it.
    assert type(array) is MappedArray and array.sum() == 499_500


def test_the_locks_of_a_local_copy_and_of_nfs_share_one_wait(tmp_path, monkeypatch):
    waits, started = [], FORK.Event()
    monkeypatch.setattr(index, 'is_local', lambda path: tmp_path in path.parents)
    monkeypatch.setattr(index, 'temporary_folder', lambda: tmp_path / 'local')
    builder = FORK.Process(
        target=load_or_build, args=('key', lambda: started.set() or signal.pause())
    )
    builder.start()
    try:
        assert started.wait(60)
        monkeypatch.setattr(index, '_QUIET_SECONDS', 0.01)
        monkeypatch.setattr(index, '_WAIT_SECONDS', 0.2)
        monkeypatch.setattr(index, 'print_log', lambda text, logger: waits.append(text))
        assert load_or_build('key', numbers).arrays['numbers'].sum() == 499_500
        assert len(waits) <= 1
    finally:
        builder.kill()
        builder.join()


def test_the_index_can_be_turned_off(cache_dir, monkeypatch):
    monkeypatch.setenv('MMBATCH_INDEX', '0')
    assert load_or_build('key', numbers).key is None and not list(cache_dir.iterdir())
    monkeypatch.setenv('MMBATCH_INDEX', 'no')
    with pytest.raises(InputError, match='must be 0'):
        load_or_build('key', numbers)
