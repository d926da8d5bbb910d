import pytest
from mmengine.registry import init_default_scope

from mmbatch import compat


def host_fixture(name):
    @pytest.fixture(name=name)
    def host():
        compat.apply()
        pytest.importorskip(f'{name}.datasets')
        init_default_scope(name)

    return host


mmdet, mmpose, mmpretrain = map(host_fixture, ('mmdet', 'mmpose', 'mmpretrain'))
