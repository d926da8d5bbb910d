"""One interface for timm's models and registered backbones: class logits and a grid of tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmbatch.errors import InputError, InputTypeError

Grid = tuple[int, int]


class Backbone(nn.Module):
    """A network with a class head. ``forward`` returns features in the network's own layout."""

    net: Any
    num_classes: int
    num_features: int
    #: The side of the images that the network was designed for.
    side = 224

    def classify(self, features: Tensor) -> Tensor:
        """Return the class logits, (B, C)."""
        raise NotImplementedError

    def classify_tokens(self, features: Tensor, shape: Sequence[int]) -> Tensor:
        """Apply the class head to each token separately, and return (B, rows, cols, C) logits."""
        tokens = self.tokens(features, shape)
        single = tokens.reshape(-1, 1, tokens.shape[-1])
        if features.ndim == 3:
            single = single.expand(-1, self.num_prefix_tokens + 1, -1)
        elif self._channels_last(features):
            single = single[:, None]
        else:
            single = single[:, 0, :, None, None]
        return self.classify(single).unflatten(0, tokens.shape[:3])

    @property
    def num_prefix_tokens(self) -> int:
        """The number of class and register tokens that come before the patch tokens."""
        for name in ('num_prefix_tokens', 'num_extra_tokens'):
            if hasattr(self.net, name):
                return getattr(self.net, name)
        return int(getattr(self.net, 'cls_token', None) is not None)

    def tokens(self, features: Tensor, shape: Sequence[int]) -> Tensor:
        """Return the features as (B, rows, cols, D). ``shape`` is the images' (height, width)."""
        if features.ndim == 4:
            return features if self._channels_last(features) else features.permute(0, 2, 3, 1)
        if features.ndim != 3:
            raise InputError(
                f'{type(self.net).__name__} gives features of shape {tuple(features.shape)}, which '
                "hold no tokens. Have it return a feature map (out_type='featmap' for "
                "mmpretrain's transformers), or set token_head=False."
            )
        count = features.shape[1] - self.num_prefix_tokens
        grids = [(rows, count // rows) for rows in range(1, count + 1) if count % rows == 0]
        grid = min(grids, key=lambda g: abs(g[0] * shape[1] - g[1] * shape[0]))
        return features[:, self.num_prefix_tokens :].unflatten(1, grid)

    def _channels_last(self, features: Tensor) -> bool:
        declared = getattr(self.net, 'output_fmt', None) == 'NHWC'
        return declared or features.shape[1] != self.num_features

    @torch.no_grad()
    def probe(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Return the features of one blank image, without changing any statistics or generators."""
        # eval() and train() would reset frozen stages, so save and restore each module's mode.
        modes = {module: module.training for module in self.modules()}
        for module in modes:
            module.training = False
        try:
            return self(like.new_zeros(1, like.shape[1], *shape))
        except (AssertionError, RuntimeError) as error:
            raise InputError(
                f"{type(self.net).__name__} can't take images {shape[0]} high and {shape[1]} wide: "
                f'{error} Use a size that it takes, such as a multiple of its patch size.'
            ) from error
        finally:
            for module, mode in modes.items():
                module.training = mode
            # Otherwise autocast would reuse the weights that it cast here, which have no gradient.
            torch.clear_autocast_cache()


class TimmBackbone(Backbone):
    """A timm model with its own head.

    This class has no ``init_weights``, so that MMEngine doesn't call timm's method of that name,
    which would overwrite the pretrained weights.
    """

    def __init__(self, name: str, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        try:
            import timm
        except ModuleNotFoundError as error:
            raise InputError(f'The model {name!r} needs timm. Run `pip install timm`.') from error
        try:
            try:
                self.net = timm.create_model(name, **{'dynamic_img_size': True, **arguments})
            except TypeError:  # Only some transformers have the option, and CNNs don't need it.
                self.net = timm.create_model(name, **arguments)
        except (RuntimeError, OSError, TypeError, ValueError) as error:
            raise InputError(
                f"timm can't make the model {name!r}: {error}. timm.list_models(pretrained=True) "
                'gives the names, and pretrained weights need the network or a filled cache.'
            ) from error
        self.num_classes, self.num_features = self.net.num_classes, self.net.num_features
        self.side = self.net.pretrained_cfg.get('input_size', [self.side])[-1]

    def forward(self, images: Tensor) -> Tensor:
        return self.net.forward_features(images)

    def classify(self, features: Tensor) -> Tensor:
        return self.net.forward_head(features)


class RegisteredBackbone(Backbone):
    """Adds a linear head to a module that returns a feature map, tokens, or a list of these."""

    def __init__(self, net: nn.Module, num_classes: int) -> None:
        super().__init__()
        self.net, self.num_classes = net, num_classes
        side = getattr(net, 'img_size', self.side)
        shape = (side, side) if isinstance(side, int) else tuple(side)
        self.side = shape[0]
        features = self.probe(shape, next(net.parameters(), torch.empty(0)).new_empty(1, 3))
        self.num_features = features.shape[1 if features.ndim == 4 else -1]
        self.head = nn.Linear(self.num_features, num_classes)

    def init_weights(self) -> None:
        if hasattr(self.net, 'init_weights') and not getattr(self.net, 'is_init', False):
            self.net.init_weights()

    def forward(self, images: Tensor) -> Tensor:
        features = self.net(images)
        return features[-1] if isinstance(features, (list, tuple)) else features

    def classify(self, features: Tensor) -> Tensor:
        if features.ndim == 4:
            features = features.mean((2, 3))
        elif features.ndim == 3:
            features = features[:, 0] if self.num_prefix_tokens else features.mean(1)
        return self.head(features)


def build_backbone(
    backbone: object,
    num_classes: int | None,
    pretrained: bool,
    timm_args: Mapping[str, object] | None,
) -> Backbone:
    """Wrap a timm model's name, a registered backbone's config, or a module."""
    if isinstance(backbone, str):
        head = {} if num_classes is None else {'num_classes': num_classes}
        return TimmBackbone(backbone, {'pretrained': pretrained, **head, **(timm_args or {})})
    if not isinstance(backbone, (Mapping, nn.Module)):
        raise InputTypeError(
            f"backbone must be a timm model's name, a config or a module, but got {backbone!r}."
        )
    if pretrained or timm_args:
        raise InputError(
            "pretrained and timm_args are for a backbone given by timm's name. A registered "
            "backbone loads weights through its own init_cfg=dict(type='Pretrained', ...)."
        )
    if num_classes is None:
        raise InputError('A backbone that is not from timm has no head, so give num_classes.')
    net = backbone if isinstance(backbone, nn.Module) else MODELS.build(dict(backbone))
    return RegisteredBackbone(net, num_classes)
