"""MixToken (Jiang et al. 2021): pairs of samples swap a rectangle of their tokens.

Samples i and B - 1 - i form a pair. The model swaps the output tokens back before the loss.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from mmbatch.models.backbones import Backbone, Grid
from mmbatch.ops.mixing.draw import Patch, draw_patch
from mmbatch.ops.no_compile import mark_static_shape, uncompiled


class TokenLayout(NamedTuple):
    """A backbone's token grid for one image shape.

    Attributes:
        grid: The (rows, cols) of the output tokens.
        embedded: Whether the patch embedding has the same grid, as in a ViT.
    """

    grid: Grid
    embedded: bool

    @classmethod
    def find(cls, backbone: Backbone, images: Tensor) -> 'TokenLayout':
        """Find the grid by running a blank image, since each backbone rounds sizes differently."""
        embeddings: list[Tensor] = []

        def keep(tokens: Tensor) -> Tensor:
            embeddings.append(tokens)
            return tokens

        with _after_embedding(backbone, keep):
            features = backbone.probe(images.shape[2:], images)
        _, rows, cols, _ = backbone.tokens(features, images.shape[2:]).shape
        embedded = len(embeddings) == 1 and _on_grid(embeddings[0], (rows, cols)) is not None
        return cls((rows, cols), embedded)


@uncompiled
def draw_box(grid: Grid) -> Patch:
    """Draw the x1, y1, x2, y2 of the tokens to swap."""
    # Draw from torch's CPU generator, which mmbatch's loops seed for each step.
    return draw_patch(int(torch.randint(2**62, (), device='cpu')), grid)


def mixed_features(backbone: Backbone, images: Tensor, layout: TokenLayout, box: Patch) -> Tensor:
    """Return the backbone's features, with ``box`` swapped within each pair of samples."""
    if layout.embedded:
        with _after_embedding(
            backbone, lambda x: mark_static_shape(swap_tokens(x, layout.grid, box))
        ):
            return backbone(images)
    # A CNN has no tokens before its last stage, so swap the pixels that the tokens cover.
    (rows, cols), (height, width) = layout.grid, images.shape[2:]
    x1, y1, x2, y2 = box
    cells = (x1 * width // cols, y1 * height // rows, x2 * width // cols, y2 * height // rows)
    return backbone(swap_tokens(images, (height, width), cells))


@uncompiled
def swap_tokens(tokens: Tensor, grid: Grid, box: Patch) -> Tensor:
    """Return a copy of ``tokens`` with ``box`` swapped within each pair of samples."""
    x1, y1, x2, y2 = box
    swapped = tokens.clone()
    cells = cast(Tensor, _on_grid(swapped, grid))
    cells[:, y1:y2, x1:x2] = cells[:, y1:y2, x1:x2].flip(0)
    return swapped


def _on_grid(tokens: Tensor, grid: Sequence[int]) -> Tensor | None:
    """Return a (B, rows, cols, D) view of the tokens, or None if they don't have this grid."""
    if tokens.ndim == 3:
        return tokens.unflatten(1, grid) if tokens.shape[1] == grid[0] * grid[1] else None
    if tokens.shape[1:3] == grid:
        return tokens
    return tokens.permute(0, 2, 3, 1) if tokens.shape[2:] == grid else None


@contextmanager
def _after_embedding(backbone: Backbone, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    @uncompiled
    def hook(module: nn.Module, arguments: object, output: Tensor | tuple[Tensor, ...]) -> object:
        # mmpretrain's embedding returns (tokens, grid).
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    embedding = getattr(backbone.net, 'patch_embed', None)
    if not isinstance(embedding, nn.Module):
        yield
        return
    with embedding.register_forward_hook(hook):
        yield
