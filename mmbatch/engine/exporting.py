"""Exports a classifier as a model folder that timm can load."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from mmbatch.context import Scale
from mmbatch.engine.classifier import Classifier
from mmbatch.engine.teacher import require_finite
from mmbatch.errors import InputError
from mmbatch.models.backbones import TimmBackbone
from mmbatch.models.cls_preprocessor import ClsDataPreprocessor
from mmbatch.transforms.classification import CenterCrop, LoadImage, PackClsInputs

#: The keys of timm's ``pretrained_cfg`` that training doesn't change.
_KEPT_TIMM_KEYS = ('fixed_input_size', 'first_conv', 'classifier', 'license')
_ADVICE = '`mmbatch predict` takes this checkpoint as it is.'


def export(classifier: Classifier, folder: Path) -> list[str]:
    """Write ``model.safetensors`` and ``config.json``, if timm gets the same logits from them.

    Returns:
        Messages for the user about what the export leaves out.
    """
    model = classifier.model
    if not isinstance(model.backbone, TimmBackbone):
        raise InputError(
            f"timm can't load the backbone {type(model.backbone.net).__name__}. Only a model that "
            f"is trained with a timm name, such as backbone='resnet18', can be exported. {_ADVICE}"
        )
    from safetensors.torch import save

    crop, notes = _find_crop(classifier)
    scale = classifier.planned_scale or crop.scale
    try:
        config = json.dumps(_timm_config(classifier, crop, scale), indent=2)
    except TypeError as error:
        raise InputError(f'timm_args must be plain values to be written: {error}.') from error
    # Copies, as safetensors refuses tensors that share memory.
    weights = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in model.backbone.net.state_dict().items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, 'config.json').write_text(config + '\n', 'utf-8')
        Path(scratch, 'model.safetensors').write_bytes(save(weights, {'format': 'pt'}))
        _check_loads(scratch, model.backbone, scale)
        folder.mkdir(parents=True, exist_ok=True)
        for name in ('model.safetensors', 'config.json'):
            shutil.move(Path(scratch, name), folder / name)
    if model.token_head is not None and (vote := model.settings.token_vote):
        notes.append(
            f'The checkpoint predicts with a token vote of {vote:g}, which timm has no head for. '
            'The export drops it, so some predictions differ. To score the model without it, give '
            '`mmbatch test` --cfg-options model.token_vote=0.'
        )
    return notes


def _find_crop(classifier: Classifier) -> tuple[CenterCrop, list[str]]:
    transforms = [t for t in classifier.transforms if not isinstance(t, (LoadImage, PackClsInputs))]
    if len(transforms) == 1 and isinstance(transforms[0], CenterCrop):
        return transforms[0], []
    crop = next((t for t in transforms if isinstance(t, CenterCrop)), None)
    crop = crop or CenterCrop(classifier.scale, crop_pct=1)
    width, height = classifier.planned_scale or crop.scale
    names = ' and '.join(type(transform).__name__ for transform in transforms) or 'no crop'
    return crop, [
        f"The test pipeline has {names}, but timm's preprocessing is one centre crop, here of "
        f'{width} × {height}. Prepare the images as the pipeline does to get the same predictions.'
    ]


def _timm_config(classifier: Classifier, crop: CenterCrop, scale: Scale) -> dict[str, object]:
    net, preprocessor = classifier.model.backbone.net, classifier.model.data_preprocessor
    if not (isinstance(preprocessor, ClsDataPreprocessor) and preprocessor.to_rgb):
        raise InputError(
            "timm's preprocessing normalises RGB images, so an export needs a "
            f'ClsDataPreprocessor with to_rgb=True. {_ADVICE}'
        )
    given = classifier.settings.get('timm_args')
    arguments = dict(given) if isinstance(given, Mapping) else {}
    for source in ('pretrained', 'pretrained_cfg', 'pretrained_cfg_overlay', 'checkpoint_path'):
        arguments.pop(source, None)
    if getattr(net, 'dynamic_img_size', False):
        arguments['dynamic_img_size'] = True
    published = net.pretrained_cfg
    return {
        'architecture': published['architecture'],
        'num_classes': len(classifier.classes),
        'label_names': classifier.classes,
        'model_args': arguments,
        'pretrained_cfg': {
            **{key: published[key] for key in _KEPT_TIMM_KEYS if key in published},
            'input_size': [3, scale[1], scale[0]],
            'interpolation': crop.interpolation,
            'crop_pct': crop.crop_pct,
            'crop_mode': 'center',
            'mean': [round(value / 255, 7) for value in preprocessor.mean.flatten().tolist()],
            'std': [round(value / 255, 7) for value in preprocessor.std.flatten().tolist()],
        },
    }


@torch.no_grad()
def _check_loads(folder: str, backbone: TimmBackbone, scale: Scale) -> None:
    import timm

    images = torch.randn(1, 3, scale[1], scale[0], generator=torch.Generator().manual_seed(0))
    require_finite(expected := backbone.classify(backbone(images)), 'a trial image')
    try:
        reloaded = timm.create_model(f'local-dir:{folder}', pretrained=True).eval()(images)
        torch.testing.assert_close(reloaded, expected, rtol=1e-3, atol=1e-4)
    except Exception as error:  # Each of timm's models fails in its own way.
        raise InputError(
            f"timm {timm.__version__} doesn't give this model back from a folder: {error!s:.300}\n"
            f'{_ADVICE}'
        ) from error
