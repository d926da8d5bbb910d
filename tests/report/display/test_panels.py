import numpy as np
import pytest

from mmbatch.report.display.panels import _heat


@pytest.mark.parametrize('codec', ['UDPHeatmap', 'MegviiHeatmap'])
def test_heatmaps_glow_at_the_keypoint_only_whatever_their_codec(codec):
    codecs = pytest.importorskip('mmpose.codecs')
    options = {'heatmap_type': 'combined'} if codec == 'UDPHeatmap' else {'kernel_size': 7}
    encoder = getattr(codecs, codec)((192, 256), (48, 64), **options)
    heat = _heat(encoder.encode(np.array([[[40.0, 80.0]]]), np.ones((1, 1)))['heatmaps'])
    assert heat[20, 10] == heat.max() == pytest.approx(1)
    assert heat.min() == 0 and (heat > 0.1).mean() < 0.05
