import pytest
import torch
from torch.nn import functional
from torchvision.transforms.functional import normalize

from mmbatch import ClsDataPreprocessor
from mmbatch.errors import InputError

IMAGES = torch.randint(256, (3, 3, 32, 64), generator=torch.Generator().manual_seed(0)).byte()
EXPECTED = normalize(IMAGES.flip(1) / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
RESIZE = {'type': 'mmbatch.BatchSyncRandomResize', 'random_sizes': [64]}
MIXUP = {'type': 'mmbatch.TokenLabelMixup'}


@pytest.mark.parametrize('inputs', [IMAGES, list(IMAGES), IMAGES.float()])
def test_bgr_becomes_normalised_rgb_and_evaluation_is_not_augmented(inputs):
    result = ClsDataPreprocessor(batch_augments=[RESIZE, MIXUP])({'inputs': inputs})
    torch.testing.assert_close(result['inputs'], EXPECTED)
    assert torch.equal(inputs[0].byte(), IMAGES[0])


def test_training_is_resized():
    result = ClsDataPreprocessor(batch_augments=[RESIZE])({'inputs': list(IMAGES)}, True)
    expected = functional.interpolate(EXPECTED, (64, 128), mode='bilinear')
    torch.testing.assert_close(result['inputs'], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ('options', 'batch', 'message'),
    [
        ({}, {'inputs': [IMAGES[0], IMAGES[0, :, :8]]}, 'one shape'),
        ({'batch_augments': [MIXUP]}, {'inputs': IMAGES, 'targets': torch.eye(3)}, 'mix it again'),
        ({'batch_augments': [MIXUP, MIXUP]}, None, 'more than one'),
        ({'mean': [0.5] * 3, 'std': [0.2] * 3}, None, 'Multiply'),
    ],
)
def test_mistakes_are_explained(options, batch, message):
    with pytest.raises(InputError, match=message):
        ClsDataPreprocessor(**options)(batch, True)
