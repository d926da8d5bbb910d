"""Turns a list of images into a batch: stacks, normalises, pads and resizes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from mmbatch.ops.buffer_pool import empty
from mmbatch.ops.devices import empty_to_move, fits_numpy, is_pageable, move
from mmbatch.ops.resizing.image import OPENCV_MODES, fill_margins, for_each_image, resize_images

#: (C, H, W) images of any sizes, or a stacked (B, C, H, W) batch.
Images = Sequence[Tensor] | Tensor


@dataclass(frozen=True)
class Stacker:
    """Makes a normalised float32 batch from images.

    Attributes:
        mean, std: Tensors of shape (C or 1, 1, 1) on ``device``, in the batch's channel order. None
            means no normalising.
        pad_value: The value of the padding, after normalising.
        flip_channels: Whether to reverse the order of the channels.
        non_blocking: Whether copies of images that the caller has pinned are asynchronous too.
    """

    device: torch.device
    mean: Tensor | None = None
    std: Tensor | None = None
    pad_value: float = 0
    flip_channels: bool = False
    non_blocking: bool = False

    def __call__(
        self, images: Images, padded: tuple[int, int], shape: tuple[int, int], mode: str
    ) -> Tensor:
        """Pad each image to ``padded``, then resize the batch to ``shape``."""
        on_cpu = self.device.type == 'cpu'
        if not (on_cpu and all(image.dtype == torch.uint8 and image.is_cpu for image in images)):
            return resize_images(self._stack_on_device(images, padded), shape, mode)
        first_shape = shape if mode in OPENCV_MODES else padded
        return resize_images(self._stack_by_planes(images, padded, first_shape, mode), shape, mode)

    def _stack_on_device(self, images: Images, padded: tuple[int, int]) -> Tensor:
        """Copy the images to the device, and normalise and pad them there.

        Images in pageable memory are first gathered on the CPU, and sent in one copy. Images that
        the loader has pinned are sent one by one, which saves the CPU a pass over them.
        """
        parts = [images] if isinstance(images, Tensor) else [image[None] for image in images]
        # Copy uint8 to the device, which is a quarter of the size of float32.
        dtype = torch.uint8 if all(part.dtype == torch.uint8 for part in parts) else torch.float32
        shape, count = (len(images), parts[0].shape[1], *padded), len(parts[0])
        if len(parts) > 1 and all(fits_numpy(p) and is_pageable(p, self.device) for p in parts):
            batch = empty_to_move(shape, dtype, self.device)
            for target, part in zip(batch.numpy(), parts, strict=True):
                target[:, : part.shape[2], : part.shape[3]] = part.numpy()[0]
            batch = move(batch, self.device)
        else:
            batch = empty(shape, dtype, self.device)
            for i, part in enumerate(parts):
                moved = move(part.to(dtype), self.device, self.non_blocking)
                batch[i : i + count, :, : part.shape[2], : part.shape[3]] = moved
        batch = self._normalize((batch.flip(1) if self.flip_channels else batch).float())
        for i, part in enumerate(parts):
            if part.shape[2:] != padded:
                fill_margins(batch[i : i + count], part.shape[2], part.shape[3], self.pad_value)
        return batch

    def _stack_by_planes(
        self, images: Images, padded: tuple[int, int], shape: tuple[int, int], mode: str
    ) -> Tensor:
        """Process uint8 images one channel at a time, so that the work stays in the CPU cache."""
        channels = len(images[0])
        tables = self._normalize(torch.arange(256.0).float().repeat(channels, 1, 1)).numpy()
        batch = empty((len(images), channels, *shape), torch.float32)
        planes = batch.numpy()

        def work(indices: range) -> None:
            scratch = None if shape == padded else np.empty(padded, np.float32)
            for i in indices:
                image = images[i].numpy()[:: -1 if self.flip_channels else 1]
                height, width = image.shape[1:]
                for source, table, plane in zip(image, tables, planes[i], strict=True):
                    floats = plane if scratch is None else scratch
                    cv2.LUT(source, table, floats[:height, :width])
                    fill_margins(floats, height, width, self.pad_value)
                    if scratch is not None:
                        cv2.resize(scratch, shape[::-1], plane, interpolation=OPENCV_MODES[mode])

        for_each_image(work, len(images), batch.numel())
        return batch

    def _normalize(self, floats: Tensor) -> Tensor:
        if self.mean is None or self.std is None:
            return floats
        return floats.sub_(self.mean).div_(self.std)
