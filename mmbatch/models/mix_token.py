"""MixToken (Jiang et al. 2021): partners swap a rectangle of tokens, and swap the outputs back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast

from torch import Tensor, nn

from mmbatch.models.backbones import Backbone, Grid
from mmbatch.ops.eager import fix_shape, uncompiled

#: x1, y1, x2, y2, in tokens.
Box = tuple[int, int, int, int]


class TokenLayout(NamedTuple):
    """A backbone's (rows, cols) at one image shape, and whether its patch embedding has them."""

    grid: Grid
    embedded: bool


def find_token_layout(backbone: Backbone, images: Tensor) -> TokenLayout:
    """Run a blank image through, since only the backbone knows how it rounds its sizes."""
    embeddings: list[Tensor] = []

    def keep(tokens: Tensor) -> Tensor:
        embeddings.append(tokens)
        return tokens

    with _after_embedding(backbone, keep):
        features = backbone.probe(images.shape[2:], images)
    _, rows, cols, _ = backbone.tokens(features, images.shape[2:]).shape
    embedded = len(embeddings) == 1 and _on_grid(embeddings[0], (rows, cols)) is not None
    return TokenLayout((rows, cols), embedded)


def mixed_features(backbone: Backbone, images: Tensor, layout: TokenLayout, box: Box) -> Tensor:
    """The backbone's features, with ``box`` swapped between samples i and B - 1 - i."""
    if layout.embedded:
        with _after_embedding(backbone, lambda x: fix_shape(swap_tokens(x, layout.grid, box))):
            return backbone(images)
    # A CNN has no tokens before its last stage, so the pixels of their cells are swapped.
    (rows, cols), (height, width) = layout.grid, images.shape[2:]
    x1, y1, x2, y2 = box
    cells = (x1 * width // cols, y1 * height // rows, x2 * width // cols, y2 * height // rows)
    return backbone(swap_tokens(images, (height, width), cells))


@uncompiled
def swap_tokens(tokens: Tensor, grid: Grid, box: Box) -> Tensor:
    """A copy of ``tokens``, in any usual layout, with ``box`` swapped between partners."""
    x1, y1, x2, y2 = box
    swapped = tokens.clone()
    cells = cast(Tensor, _on_grid(swapped, grid))
    cells[:, y1:y2, x1:x2] = cells[:, y1:y2, x1:x2].flip(0)
    return swapped


def _on_grid(tokens: Tensor, grid: Sequence[int]) -> Tensor | None:
    """A (B, rows, cols, D) view, or None if the tokens don't lie on this grid."""
    if tokens.ndim == 3:
        return tokens.unflatten(1, grid) if tokens.shape[1] == grid[0] * grid[1] else None
    if tokens.shape[1:3] == grid:
        return tokens
    return tokens.permute(0, 2, 3, 1) if tokens.shape[2:] == grid else None


@contextmanager
def _after_embedding(backbone: Backbone, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    @uncompiled
    def hook(module: nn.Module, arguments: object, output: Tensor | tuple[Tensor, ...]) -> object:
        # mmpretrain's embedding returns its grid beside the tokens.
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    embedding = getattr(backbone.net, 'patch_embed', None)
    if not isinstance(embedding, nn.Module):
        yield
        return
    with embedding.register_forward_hook(hook):
        yield
