"""The classifier that learns from token labels."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from mmengine import registry as root
from mmengine.logging import print_log
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from torch import Tensor, nn

from mmbatch.errors import InputError, check_choice, check_flag, check_int, check_number
from mmbatch.hosts.private_names import require_private_names
from mmbatch.models.backbones import Backbone, Grid, build_backbone
from mmbatch.models.cls_preprocessor import ClsDataPreprocessor
from mmbatch.models.mix_token import TokenLayout, draw_box, mixed_features, swap_tokens
from mmbatch.models.token_label_loss import TokenLabelCrossEntropy
from mmbatch.models.token_label_mixup import TokenLabelMixup
from mmbatch.ops.no_compile import mark_static_shape, uncompiled
from mmbatch.ops.tokens.targets import TokenTargets
from mmbatch.registry import MODELS

#: The key under which a state dict stores the settings.
SETTINGS_KEY = 'token_settings'
_CLASS_TARGETS = ('label', 'teacher')
_MIX_TOKEN = (False, True, None)
Config = Mapping[str, Any]
Targets = Tensor | TokenTargets | Callable[..., Tensor | TokenTargets] | None
Samples = Sequence[BaseDataElement] | None


class TokenSettings(NamedTuple):
    """The three arguments of ``TokenLabelClassifier`` that have these names."""

    class_target: str = 'label'
    temperature: float = 4.0
    token_vote: float = 0.0

    def override(
        self, class_target: str | None, temperature: float | None, token_vote: float | None
    ) -> 'TokenSettings':
        """Return a copy in which each argument that is not None replaces the current value."""
        class_target = self.class_target if class_target is None else class_target
        temperature = self.temperature if temperature is None else temperature
        token_vote = self.token_vote if token_vote is None else token_vote
        return TokenSettings(
            check_choice('class_target', class_target, _CLASS_TARGETS),
            check_number('temperature', temperature, 0.01, 100),
            check_number('token_vote', token_vote),
        )


#: The settings of LV-ViT (Jiang et al. 2021).
_LV_VIT = TokenSettings('teacher', 1.0, 0.5)


def _settings_to_tensor(settings: TokenSettings, mix_token: bool | None) -> Tensor:
    """Encode the settings as a tensor, since weight averaging and safetensors take only tensors."""
    target, mixing = _CLASS_TARGETS.index(settings.class_target), _MIX_TOKEN.index(mix_token)
    return torch.tensor([target, *settings[1:], mixing], dtype=torch.float64, device='cpu')


def _settings_from_tensor(record: Tensor | None) -> tuple[TokenSettings, bool | None]:
    """Decode the settings and ``mix_token``. Those that a checkpoint lacks get LV-ViT's values."""
    if record is None:
        return _LV_VIT, True
    values = record.tolist() if record.ndim == 1 else []
    if len(values) == 3:
        values.append(_MIX_TOKEN.index(True))
    if len(values) != 4 or values[0] not in (0, 1) or values[3] not in (0, 1, 2):
        raise InputError(
            f"The checkpoint's {SETTINGS_KEY} must be a class target of 0 or 1, a temperature, a "
            f'vote and a mix_token of 0 to 2, but is {record.tolist()!s:.80}.'
        )
    target, temperature, vote, mixing = values
    settings = TokenSettings().override(_CLASS_TARGETS[int(target)], temperature, vote)
    return settings, _MIX_TOKEN[int(mixing)]


@MODELS.register_module()
class TokenLabelClassifier(BaseModel):
    """An image classifier with a class head and a token head, as in LV-ViT (Jiang et al. 2021).

    It maps images (B, 3, H, W) to logits (B, num_classes). In training, each token learns from the
    image's label map, or from its plain label if there is no map.

    If there is a token head, the state dict stores ``class_target``, ``temperature``,
    ``token_vote`` and ``mix_token``. Loading it restores those that are left at None here. The
    attribute ``settings`` holds the first three.

    Args:
        backbone: The name of a timm model, the config of a registered backbone, or a module.
        num_classes: The number of classes. None takes the timm model's. Default: ``None``.
        pretrained: Load timm's weights. The head is loaded too, if the number of classes is
            unchanged. Default: ``False``.
        timm_args: More arguments for ``timm.create_model``. Default: ``None``.
        token_head: False makes a plain classifier. Default: ``True``.
        mix_token: Use MixToken in training, if there is a token head. None means only if the patch
            embedding has the same grid as the output tokens, as in a ViT. Default: ``None``.
        class_target: What the class head learns if there are label maps: the true ``'label'``, or
            the ``'teacher'``'s prediction for the crop. None means the label if there is a token
            head, and otherwise the teacher. Default: ``None``.
        temperature: The loss divides the logits of the maps and of the token head by this. None
            means 4. Default: ``None``.
        token_vote: In a prediction, the weight of the highest token logit of each class. None means
            0. Default: ``None``.
        label_smoothing: None takes the value of the preprocessor's ``TokenLabelMixup``, or else
            0.1. Default: ``None``.
        loss: The config of ``TokenLabelCrossEntropy``. ``type`` is optional. Default: ``None``.
        data_preprocessor: The config of ``ClsDataPreprocessor``, or a module. ``type`` is optional,
            and ``mean`` and ``std`` default to the timm model's. Default: ``None``.
        init_cfg: How MMEngine initialises the weights. Default: ``None``.

    Example:
        >>> import torch
        >>> from mmengine.structures import BaseDataElement
        >>> from mmbatch import SmallCNN, TokenLabelClassifier
        >>> model = TokenLabelClassifier(SmallCNN(), num_classes=5)
        >>> images = torch.rand(2, 3, 32, 32)
        >>> model(images).shape
        torch.Size([2, 5])
        >>> samples = [BaseDataElement(gt_label=0), BaseDataElement(gt_label=3)]
        >>> list(model(images, samples, mode='loss'))
        ['loss_cls', 'loss_token']
    """

    def __init__(
        self,
        backbone: str | Config | nn.Module,
        num_classes: int | None = None,
        *,
        pretrained: bool = False,
        timm_args: Config | None = None,
        token_head: bool = True,
        mix_token: bool | None = None,
        class_target: str | None = None,
        temperature: float | None = None,
        token_vote: float | None = None,
        label_smoothing: float | None = None,
        loss: Config | None = None,
        data_preprocessor: Config | nn.Module | None = None,
        init_cfg: Config | list[Config] | None = None,
    ) -> None:
        if num_classes is not None:
            num_classes = check_int('num_classes', num_classes)
        net = build_backbone(backbone, num_classes, check_flag('pretrained', pretrained), timm_args)
        if net.num_classes < 1:
            raise InputError(f'{backbone} has no class head of its own, so give num_classes.')
        require_private_names('TokenLabelClassifier')
        super().__init__(_build_preprocessor(data_preprocessor, net), init_cfg)
        self.backbone, self.num_classes = net, net.num_classes
        self.token_head: nn.Linear | None = None
        if check_flag('token_head', token_head):
            # Start from zero, so that an untrained token head doesn't affect predictions.
            self.token_head = nn.Linear(net.num_features, self.num_classes)
            nn.init.zeros_(self.token_head.weight)
            nn.init.zeros_(self.token_head.bias)
        self.mix_token = None if mix_token is None else check_flag('mix_token', mix_token)
        self._mix_token_given = mix_token is not None
        self._given_settings = class_target, temperature, token_vote
        # Without a token head, a label map is only useful as the class head's target.
        defaults = TokenSettings() if token_head else TokenSettings('teacher')
        self.settings = defaults.override(*self._given_settings)
        self.loss_module = root.MODELS.build({'type': TokenLabelCrossEntropy, **(loss or {})})
        self.unmixed = self._target_builder(label_smoothing)
        self._layouts: dict[tuple[int, ...], TokenLayout] = {}

    def forward(
        self,
        inputs: Tensor,
        data_samples: Samples = None,
        mode: str = 'tensor',
        targets: Targets = None,
        views: Sequence[int] | None = None,
    ) -> Tensor | dict[str, Tensor] | list[BaseDataElement]:
        """Run the model. The data preprocessor provides all the arguments except ``mode``.

        Args:
            inputs: Normalised images, (B, 3, H, W).
            data_samples: One for each image, with ``gt_label`` and optionally ``label_maps``.
            mode: ``'tensor'``, ``'loss'`` or ``'predict'``.
            targets: The targets of a mixed batch, or a function that builds them for a token grid.
            views: The number of views of each image, if ``inputs`` holds several.

        Returns:
            The logits, a dict of losses, or the data samples with their predictions.
        """
        check_choice('mode', mode, ('tensor', 'loss', 'predict'))
        for sample in data_samples or ():
            if (count := sample.get('num_classes', self.num_classes)) != self.num_classes:
                raise InputError(
                    f"The model has {self.num_classes} classes, but the dataset's classes, or its "
                    f'label maps, number {count}. Set model.num_classes={count} (NUM_CLASSES for '
                    "mmbatch's configs) or, if the folder holds only some of the classes, name "
                    'them all in the classes of the dataset.'
                )
        if mode == 'loss':
            return self.loss(inputs, data_samples, targets)
        if mode == 'predict':
            return self.predict(inputs, data_samples, views)
        return self.logits(inputs)

    def logits(self, inputs: Tensor) -> Tensor:
        """Return the class logits (B, C), plus ``token_vote`` × each class's top token logit."""
        features = self._features(inputs)
        logits = self.backbone.classify(features)
        if self.token_head is None or not self.settings.token_vote:
            return logits
        tokens = self.token_head(self.backbone.tokens(features, inputs.shape[2:]))
        return logits + self.settings.token_vote * tokens.amax((1, 2))

    def dense_logits(self, inputs: Tensor) -> Tensor:
        """Return (B, C, rows, cols) logits for a label map, from the token head if there is one."""
        features, shape = self._features(inputs), inputs.shape[2:]
        if self.token_head is None:
            return self.backbone.classify_tokens(features, shape).permute(0, 3, 1, 2)
        return self.token_head(self.backbone.tokens(features, shape)).permute(0, 3, 1, 2)

    def loss(
        self, inputs: Tensor, data_samples: Samples, targets: Targets = None
    ) -> dict[str, Tensor]:
        box = None
        if self._uses_mix_token(inputs):
            layout = self.layout(inputs)
            box = draw_box(layout.grid)
            features = mixed_features(self.backbone, inputs, layout, box)
        else:
            features = self._features(inputs)
        grid, token_logits = (1, 1), None
        if self.token_head is not None:
            grid = self.layout(inputs).grid
            tokens = self.backbone.tokens(features, inputs.shape[2:])
            tokens = tokens if box is None else swap_tokens(tokens, grid, box)
            token_logits = self.token_head(tokens.flatten(1, 2))
        targets, temperature = self._loss_targets(inputs, data_samples, targets, grid)
        if token_logits is not None and temperature != 1:
            token_logits = token_logits / temperature
        outputs = (self.backbone.classify(features), token_logits, box)
        losses = self.loss_module.parts(outputs, targets)
        if token_logits is not None and temperature != 1:
            # This keeps the gradient's magnitude, as in Hinton et al. 2015.
            losses['loss_token'] = losses['loss_token'] * temperature**2
        return losses

    def _loss_targets(
        self, inputs: Tensor, data_samples: Samples, targets: Targets, grid: Grid
    ) -> tuple[Tensor | TokenTargets, float]:
        """Return the targets for this token grid, and the temperature of the token targets."""
        if targets is None:
            unmixed = self.unmixed.mix_images(inputs)
            targets = partial(self.unmixed.build_targets, data_samples, unmixed)
        elif isinstance(targets, TokenTargets) and data_samples and grid != (1, 1):
            # The collate function built these. Build them again for another grid or temperature.
            fits = targets.grid == grid and self.settings.temperature == 1
            if not fits and (maps := data_samples[0].get('mixed_maps')):
                targets = partial(maps.targets, inputs)
        temperature = 1.0
        if callable(targets):
            temperature = self.settings.temperature
            targets = targets(label_size=grid, temperature=temperature)
        elif (given := self._given_settings[1]) not in (None, 1):
            raise InputError(
                f"temperature={given} can't be applied to targets that are already built. Leave "
                'it out, or give the model data samples that hold the label maps.'
            )
        elif isinstance(targets, TokenTargets) and self.token_head and targets.grid != grid:
            raise InputError(
                f'The model has a grid of {grid} tokens, but the targets have {targets.grid}. Give '
                'the mixer that label_size, or patch_size if the image size changes.'
            )
        if isinstance(targets, Tensor) and targets.ndim == 3:
            targets = TokenTargets.from_dense(targets)
        if isinstance(targets, TokenTargets) and self.settings.class_target == 'label':
            targets = targets._replace(crops=targets.labels)
        has_tokens = isinstance(targets, TokenTargets) and targets.values is not None
        return targets, temperature if has_tokens else 1.0

    def predict(
        self, inputs: Tensor, data_samples: Samples = None, views: Sequence[int] | None = None
    ) -> list[BaseDataElement]:
        """Give each sample ``pred_score`` (C,), averaged over its views, and ``pred_label``."""
        scores = self.logits(inputs).float().softmax(1)
        if views is not None:
            scores = torch.stack([part.mean(0) for part in scores.split(list(views))])
        samples = list(data_samples or (BaseDataElement() for _ in scores))
        for sample, score, label in zip(samples, scores, scores.argmax(1, True), strict=True):
            sample.pred_score, sample.pred_label = score, label
            if 'gt_label' in sample:  # As mmpretrain's metrics expect it.
                sample.gt_label = torch.as_tensor(sample.gt_label).reshape(-1)
        return samples

    @uncompiled
    def layout(self, inputs: Tensor) -> TokenLayout:
        """Return the backbone's token grid for images of this shape."""
        shape = tuple(inputs.shape[2:])
        if shape not in self._layouts:
            self._layouts[shape] = TokenLayout.find(self.backbone, inputs)
        if self._layouts[shape].embedded:
            # torch can't compile the resize of a position embedding for a size that varies.
            mark_static_shape(inputs)
        return self._layouts[shape]

    def _uses_mix_token(self, inputs: Tensor) -> bool:
        if self.token_head is None or not self.training:
            return False
        return self.layout(inputs).embedded if self.mix_token is None else self.mix_token

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.token_head is not None:
            destination[prefix + SETTINGS_KEY] = _settings_to_tensor(self.settings, self.mix_token)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *others: object
    ) -> None:
        record = state_dict.pop(prefix + SETTINGS_KEY, None)  # The caller passes a copy.
        if self.token_head is not None and f'{prefix}token_head.weight' in state_dict:
            settings, mixing = _settings_from_tensor(record)
            settings = settings.override(*self._given_settings)
            mixing = self.mix_token if self._mix_token_given else mixing
            if (settings, mixing) != (self.settings, self.mix_token):
                taken = f'{settings} and mix_token={mixing}'
                print_log(f'The model takes {taken} from its checkpoint.', 'current')
            self.settings, self.mix_token = settings, mixing
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _features(self, inputs: Tensor) -> Tensor:
        if self.token_head is not None:
            self.layout(inputs)  # Raises a clear error for a size that the backbone can't take.
        return self.backbone(inputs)

    def _target_builder(self, smoothing: float | None) -> TokenLabelMixup:
        for mixup in getattr(self.data_preprocessor, 'mixups', ()):
            for name, value in (('num_classes', self.num_classes), ('label_smoothing', smoothing)):
                if value not in (None, getattr(mixup, name)):
                    raise InputError(
                        f'The model has {name}={value}, but its TokenLabelMixup has '
                        f'{getattr(mixup, name)}. Give both the same.'
                    )
        smoothing = 0.1 if smoothing is None else check_number('label_smoothing', smoothing, 0, 1)
        return TokenLabelMixup(0.0, label_smoothing=smoothing, num_classes=self.num_classes)


def _build_preprocessor(given: Config | nn.Module | None, backbone: Backbone) -> nn.Module:
    if isinstance(given, nn.Module):
        return given
    config: dict[str, Any] = {'type': 'mmbatch.ClsDataPreprocessor', **(given or {})}
    if config['type'] in ('mmbatch.ClsDataPreprocessor', ClsDataPreprocessor):
        trained_with = getattr(backbone.net, 'pretrained_cfg', {})
        for name in {'mean', 'std'} & trained_with.keys():
            config.setdefault(name, [255 * value for value in trained_with[name]])
    return root.MODELS.build(config)
