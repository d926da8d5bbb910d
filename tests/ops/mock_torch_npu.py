"""A mock of torch_npu: its two RoIAlign operators, computed by torchvision.

torch's dispatcher checks each call against the schema, and arguments get their meaning from the
schema's names, so a call in the wrong order gives a wrong result.
"""

import torch
import torchvision

SCHEMAS = [
    'npu_roi_align(Tensor self, Tensor rois, float spatial_scale, int pooled_height, '
    'int pooled_width, int sample_num, int roi_end_mode) -> Tensor',
    'npu_roi_alignbk(Tensor self, Tensor rois, int[] xdiff_shape, int pooled_width, '
    'int pooled_height, float spatial_scale, int sample_num, int? roi_end_mode=None) -> Tensor',
]
calls = []
_library = torch.library.Library('npu_stand_in', 'DEF')


def _compute(name, given):
    calls.append(name)
    tensor, rois, mode = given['self'], given['rois'], given.get('roi_end_mode', 1)
    grid = (given['pooled_height'], given['pooled_width'])
    assert not torch.is_grad_enabled(), 'the operators have no autograd'
    assert tensor.dtype == rois.dtype == torch.float32
    assert tensor.is_contiguous() and rois.shape[1:] == (5,) and len(rois)
    assert mode in (0, 2, 3) and given['sample_num'] >= 0
    settings = (given['spatial_scale'], given['sample_num'], mode != 0)
    if name == 'npu_roi_align':
        return torchvision.ops.roi_align(tensor, rois, grid, *settings)
    assert tensor.shape[2:] == grid, 'the backward operator takes the width first'
    scale, samples, aligned = settings
    return torch.ops.torchvision._roi_align_backward(
        tensor, rois, scale, *grid, *given['xdiff_shape'], samples, aligned
    )


def _define(schema):
    name = _library.define(schema)
    names = [argument.name for argument in torch._C.parse_schema(schema).arguments]
    _library.impl(name, lambda *args: _compute(name, dict(zip(names, args, strict=False))), 'CPU')
    return getattr(torch.ops.npu_stand_in, name)


npu_roi_align, npu_roi_alignbk = map(_define, SCHEMAS)
