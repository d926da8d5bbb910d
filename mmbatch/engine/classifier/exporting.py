"""Writing a classifier in the layout of timm's model folders."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from mmbatch.context import Scale
from mmbatch.engine.classifier.trained import Trained
from mmbatch.engine.teacher import require_finite
from mmbatch.errors import InputError
from mmbatch.models.backbones import TimmBackbone
from mmbatch.models.cls_preprocessor import ClsDataPreprocessor
from mmbatch.transforms.classification import CenterCrop, LoadImage, PackClsInputs

#: What timm knows of a model that stays true after training, unlike its source or its classes.
_STILL_TRUE = ('fixed_input_size', 'first_conv', 'classifier', 'license')
_INSTEAD = '`mmbatch predict` takes this checkpoint as it is.'


def export(trained: Trained, folder: Path) -> list[str]:
    """Write ``model.safetensors`` and ``config.json``, if timm then gives the model's logits.

    Returns what the export leaves out, in sentences.
    """
    model = trained.model
    if not isinstance(model.backbone, TimmBackbone):
        raise InputError(
            f"timm can't load the backbone {type(model.backbone.net).__name__}. Only a model that "
            f"is trained with a timm name, such as backbone='resnet18', can be exported. {_INSTEAD}"
        )
    from safetensors.torch import save

    crop, notes = _find_crop(trained)
    scale = trained.planned_scale or crop.scale
    try:
        config = json.dumps(_describe(trained, crop, scale), indent=2)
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


def _find_crop(trained: Trained) -> tuple[CenterCrop, list[str]]:
    steps = [step for step in trained.steps if not isinstance(step, (LoadImage, PackClsInputs))]
    if len(steps) == 1 and isinstance(steps[0], CenterCrop):
        return steps[0], []
    crop = next((step for step in steps if isinstance(step, CenterCrop)), None)
    crop = crop or CenterCrop(trained.scale, crop_pct=1)
    width, height = trained.planned_scale or crop.scale
    told = ' and '.join(type(step).__name__ for step in steps) or 'no crop'
    return crop, [
        f"The test pipeline has {told}, but timm's preprocessing is one centre crop, here of "
        f'{width} × {height}. Prepare the images as the pipeline does to get the same predictions.'
    ]


def _describe(trained: Trained, crop: CenterCrop, scale: Scale) -> dict[str, object]:
    net, preprocessor = trained.model.backbone.net, trained.model.data_preprocessor
    if not (isinstance(preprocessor, ClsDataPreprocessor) and preprocessor.to_rgb):
        raise InputError(
            "timm's preprocessing normalises RGB images, so an export needs a "
            f'ClsDataPreprocessor with to_rgb=True. {_INSTEAD}'
        )
    given = trained.settings.get('timm_args')
    arguments = dict(given) if isinstance(given, Mapping) else {}
    for source in ('pretrained', 'pretrained_cfg', 'pretrained_cfg_overlay', 'checkpoint_path'):
        arguments.pop(source, None)
    if getattr(net, 'dynamic_img_size', False):
        arguments['dynamic_img_size'] = True
    return {
        'architecture': net.pretrained_cfg['architecture'],
        'num_classes': len(trained.classes),
        'label_names': trained.classes,
        'model_args': arguments,
        'pretrained_cfg': {
            **{key: net.pretrained_cfg[key] for key in _STILL_TRUE if key in net.pretrained_cfg},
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
    require_finite(ours := backbone.classify(backbone(images)), 'a trial image')
    try:
        theirs = timm.create_model(f'local-dir:{folder}', pretrained=True).eval()(images)
        torch.testing.assert_close(theirs, ours, rtol=1e-3, atol=1e-4)
    except Exception as error:  # Each of timm's models fails in its own way.
        raise InputError(
            f"timm {timm.__version__} doesn't give this model back from a folder: {error!s:.300}\n"
            f'{_INSTEAD}'
        ) from error
