import pickle
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.optim import OneCycleParamScheduler

from mmbatch import compat
from mmbatch.hosts.mmcv import mmcv_is_compiled
from tests.harness.processes import environment

safe_by_default = pytest.mark.skipif(torch.__version__ < '2.6', reason='needs torch 2.6 or later')


@pytest.fixture(autouse=True)
def applied():
    compat.apply()


def test_importing_changes_nothing_and_the_opt_in_module_applies_the_workarounds():
    code = """
import sys, mmbatch.compat as compat
assert not {'torch', 'mmengine', 'mmcv', 'mmcv._ext'} & set(sys.modules)
compat.apply = lambda: print('applied')
import mmbatch.apply_compat
"""
    output = subprocess.check_output([sys.executable, '-c', code], env=environment())
    assert output.strip() == b'applied'


@pytest.mark.skipif(find_spec('mmcv') is None, reason='needs mmcv')
def test_an_mmcv_operator_works_if_compiled_and_else_says_how_to_get_it():
    from mmcv.ops import nms, soft_nms
    from mmengine.utils.dl_utils import mmcv_full_available

    boxes, scores = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5]]), torch.tensor([0.1, 0.9])
    assert mmcv_full_available() == mmcv_is_compiled()
    assert nms(boxes, scores, 0.5)[1].tolist() == [1]
    if mmcv_is_compiled():
        assert sys.modules['mmcv._ext'].__file__, 'A compiled mmcv is never replaced.'
        assert soft_nms(boxes, scores, 0.5)[1].tolist() == [1, 0]
    else:
        with pytest.raises(compat.MissingOperatorError, match=r"(?s)'softnms'.*conda-forge"):
            soft_nms(boxes, scores, 0.5)


def test_xtcocotools_decodes_a_mask():
    mask = pytest.importorskip('xtcocotools.mask')
    square = mask.merge(mask.frPyObjects([[1, 1, 3, 1, 3, 3, 1, 3]], 4, 4))
    np.testing.assert_equal(mask.decode(square), np.pad(np.ones((2, 2)), 1))


@safe_by_default
def test_what_mmengine_saves_loads_safely(tmp_path):
    arrays = [np.arange(3).astype(kind) for kind in (bool, 'u1', 'i4', 'i8', 'f2', 'f4', 'f8', str)]
    torch.save([HistoryBuffer([1, 3], [1, 1]), arrays, np.float32(2)], tmp_path / 'a.pth')
    history, loaded, scalar = torch.load(tmp_path / 'a.pth', weights_only=True)
    assert (history.statistics('mean'), scalar) == (2, 2)
    np.testing.assert_equal(loaded, arrays)


class Call:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@safe_by_default
@pytest.mark.parametrize(
    'content',
    [
        Call(print, 'ran'),
        Call(getattr, HistoryBuffer, '__init__'),
        Call(getattr, np.ndarray, 'mean'),
        Call(getattr, OneCycleParamScheduler, 'build_iter_from_epoch'),
        np.array([{}], dtype=object),
    ],
)
def test_a_checkpoint_that_reaches_further_is_still_refused(tmp_path, content):
    torch.save(content, tmp_path / 'a.pth')
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / 'a.pth')


def test_a_negative_hue_turns_red_towards_blue():
    mmcv = pytest.importorskip('mmcv')
    compat.apply()
    red = np.full((1, 1, 3), (0, 0, 255), np.uint8)
    np.testing.assert_allclose(mmcv.adjust_hue(red, -1 / 3)[0, 0], (255, 0, 0), atol=8)
