"""Loading the model that makes label maps."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from mmengine.config.utils import MODULE2PACKAGE
from mmengine.registry import MODELS, DefaultScope

from mmbatch.engine.checkpoint.reading import read_checkpoint, read_config_values
from mmbatch.engine.launch.nodes import nested_dicts
from mmbatch.errors import InputError
from mmbatch.models.token_label_classifier import TokenLabelClassifier
from mmbatch.models.token_settings import RECORD
from mmbatch.storage.images import check_scale
from mmbatch.storage.text import normal_name

_WEIGHT_FILES = ('.pth', '.pt', '.ckpt', '.bin', '.safetensors', '.tar')
_SAFE_TYPE = re.compile(r'(mm(batch|pretrain|det|pose)\.)?\w+')


@dataclass
class Teacher:
    """A model in eval mode, with the names of its classes and the (width, height) that it knows.

    ``kept`` has the model's id of each of ``classes``, if these are only some of its classes.
    """

    name: str
    model: TokenLabelClassifier
    classes: list[str] | None
    scale: tuple[int, int]
    kept: list[int] | None = None
    #: That of its run, if it comes from a checkpoint.
    config: Mapping[str, Any] = field(default_factory=dict)

    @property
    def num_classes(self) -> int:
        return self.model.num_classes if self.kept is None else len(self.kept)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.classes or ())}

    def class_of(self, image: str) -> int | None:
        """The id of the class after which an image's top folder is named, if it is."""
        return self._ids.get(normal_name(image.partition('/')[0]))

    def narrowed(self, classes: list[str]) -> 'Teacher':
        """The teacher of only these of its classes, in this order."""
        if strange := [name for name in classes if name not in self._ids]:
            known = f'are {", ".join(self.classes[:3])}, ...' if self.classes else 'have no names'
            raise InputError(
                f'The subset holds {strange[0]!r}, which is no class of {self.name}. Its classes '
                f'{known}; --classes gives them others.'
            )
        if len(classes) < 2:
            raise InputError(f'A subset needs two classes or more, but got {classes}.')
        ids = self.kept or range(self.num_classes)
        return replace(self, classes=classes, kept=[ids[self._ids[name]] for name in classes])

    @torch.no_grad()
    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        """The (B, C, rows, cols) logits of (B, 3, H, W) uint8 BGR images."""
        inputs = self.model.data_preprocessor({'inputs': pixels})['inputs']
        inputs = inputs.contiguous(memory_format=torch.channels_last)  # Quicker for CNNs.
        logits = self.model.dense_logits(inputs)
        return logits if self.kept is None else logits[:, self.kept]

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
    """A folder in the current one may share its name with a timm model."""
    is_path = os.path.isfile(teacher) or (os.path.isdir(teacher) and os.sep in teacher)
    return is_path or teacher.endswith(_WEIGHT_FILES)


def require_finite(scores: torch.Tensor, image: str) -> None:
    if not scores.isfinite().all():
        raise InputError(
            f'The model gives scores that are not finite for {image}. Its training has probably '
            'diverged: use an earlier checkpoint.'
        )


def timm_teacher(name: str, weights: str | None = None) -> Teacher:
    """A timm model with its published weights, or with those in the file ``weights``."""
    if weights is None:
        model = TokenLabelClassifier(name, pretrained=True, token_head=False)
        published = model.backbone.net.pretrained_cfg
        classes = (
            list(published.get('label_names') or _imagenet_classes(model.backbone.net)) or None
        )
    else:
        stored = read_checkpoint(weights)
        state = next((stored[key] for key in ('state_dict', 'model') if key in stored), stored)
        with torch.device('meta'):
            head = TokenLabelClassifier(name, 1, token_head=False).backbone.net.pretrained_cfg
        key = f'{head.get("classifier")}.weight'
        count = len(state[key]) if key in state else None
        model, classes = TokenLabelClassifier(name, count, token_head=False), None
        _load_weights(model.backbone.net, state, weights)
    label = f'{name} ({os.path.basename(weights)})' if weights else name
    return Teacher(label, model.eval(), classes, (model.backbone.side,) * 2)


def trained_teacher(path: str, config: Mapping[str, Any] | None = None) -> Teacher:
    """A ``TokenLabelClassifier`` from ``mmbatch train``, built by its own config or ``config``."""
    if os.path.isdir(path):
        raise InputError(f'{path} is a folder. Give a .pth file that `mmbatch train` saved.')
    stored = read_checkpoint(path)
    meta = stored.get('meta', {})
    if config is None:
        config = _stored_config(meta.get('cfg', ''), path)
    settings = dict(config['model'])
    if settings.get('type') != 'mmbatch.TokenLabelClassifier':
        raise InputError(
            f"The model must be of type 'mmbatch.TokenLabelClassifier', but that of {path} "
            f'is {settings.get("type")!r}. That class takes any registered backbone.'
        )
    with DefaultScope.overwrite_default_scope(host_scope(config)):
        model = MODELS.build({**settings, 'pretrained': False})
    _load_weights(model, stored.get('state_dict', stored), path)
    classes = meta.get('dataset_meta', {}).get('classes')
    steps = nested_dicts([config.get('val_dataloader'), config.get('train_dataloader')], '')
    scale = next((step['scale'] for _, step in steps if step.get('scale')), model.backbone.side)
    names = list(map(str, classes)) if classes else None
    return Teacher(
        os.path.basename(path), model.eval(), names, check_scale('scale', scale), config=config
    )


def is_safe_to_build(part: object) -> bool:
    """Whether a config names only registered types. MMEngine imports and calls any other path."""
    types = [str(inner['type']) for _, inner in nested_dicts(part, '') if 'type' in inner]
    return bool(types) and all(map(_SAFE_TYPE.fullmatch, types))


def host_scope(config: Mapping[str, object]) -> str:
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
    if not is_safe_to_build(config.get('model')):
        raise InputError(
            f"{path} doesn't say enough to build its model. Give the config that it was trained "
            "with as --config or, to label with a timm model's weights, --teacher NAME "
            '--weights FILE.'
        )
    return config
