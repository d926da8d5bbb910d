import os

import pytest

from mmbatch.storage.atomic import atomic_write


def test_readers_see_the_old_file_until_the_new_one_is_whole(tmp_path):
    (path := tmp_path / 'a.txt').write_text('old')
    with atomic_write(path, 'a.tmp') as temporary:
        temporary.write_text('new')
        assert path.read_text() == 'old'
    assert path.read_text() == 'new' and os.listdir(tmp_path) == ['a.txt']


def test_an_interrupted_write_leaves_only_the_old_file(tmp_path):
    (path := tmp_path / 'a.txt').write_text('old')
    with pytest.raises(KeyboardInterrupt), atomic_write(path, 'a.tmp') as temporary:
        temporary.write_text('ne')
        raise KeyboardInterrupt
    assert path.read_text() == 'old' and os.listdir(tmp_path) == ['a.txt']
