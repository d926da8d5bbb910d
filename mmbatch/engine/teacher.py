"""Loads the teacher: the model whose predictions become label maps."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from mmengine.config.utils import MODULE2PACKAGE
from mmengine.registry import MODELS, DefaultScope

from mmbatch.engine.checkpoint.reading import read_checkpoint, read_config_values
from mmbatch.engine.launch.config import nested_dicts
from mmbatch.errors import InputError
from mmbatch.models.token_label_classifier import SETTINGS_KEY, TokenLabelClassifier
from mmbatch.storage.images import check_scale
from mmbatch.storage.text import normalize_accents

_WEIGHT_FILES = ('.pth', '.pt', '.ckpt', '.bin', '.safetensors', '.tar')
_SAFE_TYPE = re.compile(r'(mm(batch|pretrain|det|pose)\.)?\w+')


@dataclass
class Teacher:
    """A trained classifier that ``label_images`` runs to make label maps.

    Args:
        name: The name for messages and for the manifest of the label maps.
        model: The classifier, in eval mode and on the device that should run it.
        classes: The names of the classes that the maps will have, or None if they have no names.
        scale: The (width, height) that the model was trained at.
        class_ids: To keep only some of the model's classes, the model's id of each of ``classes``.
            None keeps them all. Default: ``None``.
        config: The config of the training run, if the model comes from a checkpoint. Default:
            ``None``.

    Example:
        >>> import torch
        >>> import mmbatch
        >>> from mmbatch.engine.teacher import Teacher
        >>> model = mmbatch.TokenLabelClassifier(mmbatch.SmallCNN(), num_classes=3).eval()
        >>> teacher = Teacher('example', model, ['cat', 'dog', 'fox'], scale=(32, 32))
        >>> logits = teacher.logits(torch.zeros(1, 3, 32, 32, dtype=torch.uint8))
        >>> logits.shape == (1, 3, *teacher.grid(teacher.scale))
        True
        >>> teacher.subset(['fox', 'cat']).class_ids
        [2, 0]
    """

    name: str
    model: TokenLabelClassifier
    classes: list[str] | None
    scale: tuple[int, int]
    class_ids: list[int] | None = None
    config: Mapping[str, Any] | None = None

    @property
    def num_classes(self) -> int:
        return self.model.num_classes if self.class_ids is None else len(self.class_ids)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.classes or ())}

    def class_of(self, image: str) -> int | None:
        """Return the id of the class that an image's top folder is named after, or None."""
        return self._ids.get(normalize_accents(image.partition('/')[0]))

    def subset(self, classes: list[str]) -> 'Teacher':
        """Return a teacher that has only these classes, in this order."""
        if unknown := [name for name in classes if name not in self._ids]:
            known = f'are {", ".join(self.classes[:3])}, ...' if self.classes else 'have no names'
            raise InputError(
                f'The subset holds {unknown[0]!r}, which is no class of {self.name}. Its classes '
                f'{known}; --classes gives them others.'
            )
        if len(classes) < 2:
            raise InputError(f'A subset needs two classes or more, but got {classes}.')
        ids = self.class_ids or range(self.num_classes)
        return replace(self, classes=classes, class_ids=[ids[self._ids[name]] for name in classes])

    @torch.no_grad()
    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return the (B, C, rows, cols) logits of (B, 3, H, W) uint8 BGR images."""
        inputs = self.model.data_preprocessor({'inputs': pixels})['inputs']
        inputs = inputs.contiguous(memory_format=torch.channels_last)  # Quicker for CNNs.
        logits = self.model.dense_logits(inputs)
        return logits if self.class_ids is None else logits[:, self.class_ids]

    def fingerprint(self) -> str:
        """Return the SHA-256 of the weights."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.model.state_dict().items()):
            if name != SETTINGS_KEY:
                digest.update(tensor.cpu().float().contiguous().numpy().tobytes())
        return digest.hexdigest()

    def grid(self, scale: tuple[int, int]) -> tuple[int, int]:
        """Return the (rows, cols) of the map of an image whose (width, height) is ``scale``."""
        device = self.model.data_preprocessor.device
        return self.model.layout(torch.empty(1, 3, scale[1], scale[0], device=device)).grid


def is_checkpoint_path(teacher: str) -> bool:
    """Return whether ``--teacher`` is a path, and not the name of a timm model.

    A bare folder name counts as a model name, because a local folder may share a model's name.
    """
    is_path = os.path.isfile(teacher) or (os.path.isdir(teacher) and os.sep in teacher)
    return is_path or teacher.endswith(_WEIGHT_FILES)


def require_finite(scores: torch.Tensor, image: str) -> None:
    if not scores.isfinite().all():
        raise InputError(
            f'The model gives scores that are not finite for {image}. Its training has probably '
            'diverged: use an earlier checkpoint.'
        )


def timm_teacher(name: str, weights: str | None = None) -> Teacher:
    """Load a timm model with its published weights, or with those in the file ``weights``."""
    if weights is None:
        model = TokenLabelClassifier(name, pretrained=True, token_head=False)
        net = model.backbone.net
        classes = list(net.pretrained_cfg.get('label_names') or _imagenet_classes(net)) or None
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
    """Load a ``TokenLabelClassifier`` checkpoint. ``config`` replaces the one stored in it."""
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
    parts = nested_dicts([config.get('val_dataloader'), config.get('train_dataloader')], '')
    scale = next((part['scale'] for _, part in parts if part.get('scale')), model.backbone.side)
    names = list(map(str, classes)) if classes else None
    return Teacher(
        os.path.basename(path), model.eval(), names, check_scale('scale', scale), config=config
    )


def is_safe_to_build(part: object) -> bool:
    """Return whether a config names only registered types. MMEngine would import any other."""
    types = [str(inner['type']) for _, inner in nested_dicts(part, '') if 'type' in inner]
    return bool(types) and all(map(_SAFE_TYPE.fullmatch, types))


def host_scope(config: Mapping[str, object]) -> str:
    """Return the registry scope in which to look up a type that has no prefix."""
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
