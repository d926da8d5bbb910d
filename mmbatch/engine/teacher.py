"""Loading the model that makes label maps."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config.utils import MODULE2PACKAGE
from mmengine.registry import MODELS, DefaultScope

from mmbatch.datasets.images import check_scale
from mmbatch.engine.launch.config import nested_dicts
from mmbatch.engine.resume.reading import read_checkpoint, read_config_values
from mmbatch.errors import InputError
from mmbatch.models.token_label_classifier import TokenLabelClassifier
from mmbatch.models.token_settings import RECORD

_WEIGHT_FILES = ('.pth', '.pt', '.ckpt', '.bin', '.safetensors', '.tar')
_SAFE_TYPE = re.compile(r'(mm(batch|pretrain|det|pose)\.)?\w+')


@dataclass
class Teacher:
    """A model in eval mode, with the names of its classes and the (width, height) to label at."""

    name: str
    model: TokenLabelClassifier
    classes: list[str] | None
    scale: tuple[int, int]

    def fingerprint(self) -> str:
        """The SHA-256 of the weights."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.model.state_dict().items()):
            if name != RECORD:
                digest.update(tensor.cpu().float().contiguous().numpy().tobytes())
        return digest.hexdigest()

    def grid(self, scale: tuple[int, int]) -> tuple[int, int]:
        """The (rows, cols) of its map of an image of (width, height) ``scale``."""
        device = self.model.data_preprocessor.device
        return self.model.layout(torch.empty(1, 3, scale[1], scale[0], device=device)).grid


def names_a_file(teacher: str) -> bool:
    return os.path.isfile(teacher) or teacher.endswith(_WEIGHT_FILES)


def timm_teacher(name: str, weights: str | None = None) -> Teacher:
    """A timm model with its published weights, or with those in the file ``weights``."""
    if weights is None:
        model = TokenLabelClassifier(name, pretrained=True, token_head=False)
        published = model.backbone.net.pretrained_cfg
        classes = (
            list(published.get('label_names') or _imagenet_classes(model.backbone.net)) or None
        )
        side = published.get('test_input_size', published['input_size'])[-1]
    else:
        stored = read_checkpoint(weights)
        state = next((stored[key] for key in ('state_dict', 'model') if key in stored), stored)
        with torch.device('meta'):
            head = TokenLabelClassifier(name, 1, token_head=False).backbone.net.pretrained_cfg
        key = f'{head.get("classifier")}.weight'
        count = len(state[key]) if key in state else None
        model, classes = TokenLabelClassifier(name, count, token_head=False), None
        _load_weights(model.backbone.net, state, weights)
        side = model.backbone.side
    label = f'{name} ({os.path.basename(weights)})' if weights else name
    return Teacher(label, model.eval(), classes, (side, side))


def trained_teacher(path: str, config: Mapping[str, Any] | None = None) -> Teacher:
    """A ``TokenLabelClassifier`` from ``mmbatch train``, built by its own config or ``config``."""
    stored = read_checkpoint(path)
    meta = stored.get('meta', {})
    if config is None:
        config = _stored_config(meta.get('cfg', ''), path)
    settings = dict(config['model'])
    if settings.get('type') != 'mmbatch.TokenLabelClassifier':
        raise InputError(
            f"The teacher must be of type 'mmbatch.TokenLabelClassifier', but the model of {path} "
            f'is {settings.get("type")!r}. That class takes any registered backbone.'
        )
    with DefaultScope.overwrite_default_scope(_scope(config)):
        model = MODELS.build({**settings, 'pretrained': False})
    _load_weights(model, stored.get('state_dict', stored), path)
    classes = meta.get('dataset_meta', {}).get('classes')
    steps = nested_dicts([config.get('val_dataloader'), config.get('train_dataloader')], '')
    scale = next((step['scale'] for _, step in steps if step.get('scale')), model.backbone.side)
    names = list(map(str, classes)) if classes else None
    return Teacher(os.path.basename(path), model.eval(), names, check_scale('scale', scale))


def _scope(config: Mapping[str, object]) -> str:
    """The host in which a bare type, such as a backbone's, is looked up."""
    scope = str(config.get('default_scope'))
    return scope if scope in MODULE2PACKAGE else 'mmengine'


def _imagenet_classes(net: torch.nn.Module) -> list[str]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset(net)
    return ImageNetInfo(subset).label_names() if subset else []


def _load_weights(model: torch.nn.Module, state: Mapping[str, torch.Tensor], path: str) -> None:
    try:
        model.load_state_dict({key.removeprefix('module.'): value for key, value in state.items()})
    except RuntimeError as error:
        raise InputError(f"The weights in {path} don't fit the model: {error!s:.300}") from error


def _stored_config(text: str, path: str) -> dict[str, Any]:
    config = read_config_values(text)
    # MMEngine imports and calls any dotted path that is given as a type.
    types = [
        str(part['type']) for _, part in nested_dicts(config.get('model'), '') if 'type' in part
    ]
    if not types or not all(map(_SAFE_TYPE.fullmatch, types)):
        raise InputError(
            f"{path} doesn't say enough to build its model. Give the config that it was trained "
            "with as --config or, for a timm model's weights, use --teacher NAME --weights FILE."
        )
    return config
