"""3 × 3 convolution by Winograd's F(4 × 4, 3 × 3): a quarter of the multiplications, as matrix products.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). The transforms amplify
rounding errors about tenfold, which is harmless in fp32 and rules out 16-bit types. F(7 × 7, 3 × 3) computes
the 7 × 7 bins of an RoI as one tile, with 81 multiplications instead of 144, at a larger rounding error.

Shapes: O output channels, I input channels, T tiles, Q = (tile size + 2)² interpolation points.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lpld.models.optimizations.cpu.chunks import split_range
from lpld.models.optimizations.pointwise import allocate_feature_map

# By tile size, without the point at infinity. These have smaller rounding errors than the usual 0, ±1, ±2.
INTERPOLATION_POINTS = {
    4: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.2, -0.2, 0.6, -0.6, 1.125, -1.125, 2.25, -2.25),
}
MAX_SMALL_MAP_CELLS = 64  # up to this size, one matrix pads, gathers and transforms all tiles of a map
TILES_PER_CHUNK = 768  # bounds the memory of the transformed input
POINTS_PER_CHUNK = 18  # bounds the memory of the transformed weight


class _Window(NamedTuple):
    """The cells that are transformed for each tile: the tile alone, or the patch that its outputs read."""

    tile_size: int
    halo: int
    is_flipped: bool = False  # flipping both tile and patch is equivalent to flipping the kernel


def select_tile_size(x: Tensor) -> int:
    return 7 if x.shape[2:] == (7, 7) else 4


def _build_vandermonde_matrix(tile_size: int, coefficient_count: int) -> Tensor:
    """The matrix that evaluates a polynomial at the interpolation points and at infinity."""
    powers = torch.arange(coefficient_count, device="cpu")
    points = torch.tensor(INTERPOLATION_POINTS[tile_size], dtype=torch.float64, device="cpu")
    return torch.cat([points[:, None] ** powers, (powers == coefficient_count - 1)[None]])


@cache
def _get_window_transform(window: _Window, dtype: torch.dtype) -> Tensor:
    """(Q, cells of the window)."""
    if window.halo:
        matrix = _build_vandermonde_matrix(window.tile_size, window.tile_size + 2).inverse().T.contiguous()
    else:
        matrix = _build_vandermonde_matrix(window.tile_size, window.tile_size)
    matrix = torch.kron(matrix, matrix).to(dtype)
    return matrix.flip(1) if window.is_flipped else matrix


@cache
def _get_weight_transform(tile_size: int, dtype: torch.dtype) -> Tensor:
    """(Q, 9)."""
    matrix = _build_vandermonde_matrix(tile_size, 3)
    return torch.kron(matrix, matrix).to(dtype)


@cache
def _get_small_map_transform(height: int, width: int, window: _Window, dtype: torch.dtype) -> Tensor:
    """(T · Q, H · W)."""
    basis = torch.eye(height * width, dtype=dtype, device="cpu").view(1, height, width, -1)
    all_rows = slice(0, height + -height % window.tile_size)
    return _gather_and_transform(basis, all_rows, window).flatten(0, 1)


def _flatten_taps(weight: Tensor) -> Tensor:
    """(O, I, 3, 3) → (O, 9, I). It is a view if `weight` is channels-last."""
    return weight.permute(0, 2, 3, 1).flatten(1, 2)


def transform_weight(weight: Tensor, tile_size: int, points: slice = slice(None)) -> Tensor:
    """(O, I, 3, 3) → (Q, O, I), or the `points` of it."""
    matrix = _get_weight_transform(tile_size, weight.dtype)[points]
    return torch.bmm(matrix.expand(len(weight), -1, -1), _flatten_taps(weight)).transpose(0, 1)


def _gather_and_transform(cells: Tensor, rows: slice, window: _Window) -> Tensor:
    """(N, H, W, C) → (T, Q, C), for the tiles in `rows`."""
    _, height, width, channels = cells.shape
    tile_size, halo, _ = window
    window_size = tile_size + 2 * halo
    horizontal_padding = (halo, halo + -width % tile_size)
    vertical_padding = (halo - rows.start, rows.stop + halo - height)  # negative values crop
    padded = F.pad(cells, (0, 0, *horizontal_padding, *vertical_padding))
    windows = padded.unfold(1, window_size, tile_size).unfold(2, window_size, tile_size)
    windows = windows.permute(0, 1, 2, 4, 5, 3).reshape(-1, window_size**2, channels)
    return _get_window_transform(window, cells.dtype).expand(len(windows), -1, -1) @ windows


def _transform_input(cells: Tensor, rows: slice, window: _Window) -> Tensor:
    """(N, H, W, C) → (Q, T, C), for the tiles in `rows`."""
    batch_size, height, width, channels = cells.shape
    if height * width > MAX_SMALL_MAP_CELLS:
        return _gather_and_transform(cells, rows, window).transpose(0, 1)
    matrix = _get_small_map_transform(height, width, window, cells.dtype)
    transformed = matrix.expand(batch_size, -1, -1) @ cells.flatten(1, 2)
    return transformed.view(-1, (window.tile_size + 2) ** 2, channels).transpose(0, 1)


def _transform_output(products: Tensor, window: _Window, output: Tensor) -> None:
    """The transpose of `_transform_input`: from (Q, T, C) into `output` (N, H, W, C)."""
    batch_size, height, width, channels = output.shape
    tile_size = window.tile_size
    products = products.transpose(0, 1)
    if height * width > MAX_SMALL_MAP_CELLS:
        tiles = _get_window_transform(window, products.dtype).T.expand(len(products), -1, -1) @ products
        row_count = math.ceil(height / tile_size)
        column_count = math.ceil(width / tile_size)
        tiles = tiles.view(batch_size, row_count, column_count, tile_size, tile_size, channels).transpose(
            2, 3
        )
        cells = tiles.reshape(batch_size, row_count * tile_size, column_count * tile_size, channels)
        output.copy_(cells[:, :height, :width])
    else:
        matrix = _get_small_map_transform(height, width, window, products.dtype).T.expand(batch_size, -1, -1)
        torch.bmm(matrix, products.reshape(batch_size, -1, channels), out=output.flatten(1, 2))


def _split_into_chunks(x: Tensor) -> Iterator[tuple[slice, slice]]:
    """Slices of the batch and of the rows: several small maps, or a band of whole tiles of a large one."""
    tile_size = select_tile_size(x)
    row_count = math.ceil(x.shape[2] / tile_size)
    column_count = math.ceil(x.shape[3] / tile_size)
    for images in split_range(len(x), max(1, TILES_PER_CHUNK // (row_count * column_count))):
        for band in split_range(row_count, max(1, TILES_PER_CHUNK // column_count)):
            yield images, slice(band.start * tile_size, band.stop * tile_size)


def _convolve(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    """If `transposed`, the kernel is flipped and maps O channels to I."""
    tile_size = select_tile_size(x)
    is_transformed = weight.dim() == 3
    out_channels, in_channels = weight.shape[1:] if is_transformed else weight.shape[:2]
    output = allocate_feature_map(x, in_channels if transposed else out_channels)
    input_cells = x.permute(0, 2, 3, 1)
    output_cells = output.permute(0, 2, 3, 1)
    for images, rows in _split_into_chunks(x):
        patches = _transform_input(input_cells[images], rows, _Window(tile_size, 1, transposed))
        products = patches.new_empty(*patches.shape[:2], output.shape[1])
        for points in split_range(len(patches), POINTS_PER_CHUNK):
            factors = weight[points] if is_transformed else transform_weight(weight, tile_size, points)
            # bmm is one batched call only if `out` is contiguous.
            torch.bmm(patches[points], factors if transposed else factors.mT, out=products[points])
        _transform_output(products, _Window(tile_size, 0, transposed), output_cells[images, rows])
    return output


def _compute_weight_gradient(x: Tensor, weight: Tensor, grad_output: Tensor) -> Tensor:
    tile_size = select_tile_size(x)
    grad_weight = torch.zeros_like(weight, memory_format=torch.channels_last)
    for images, rows in _split_into_chunks(x):
        tiles = _transform_input(grad_output.permute(0, 2, 3, 1)[images], rows, _Window(tile_size, halo=0))
        patches = _transform_input(x.permute(0, 2, 3, 1)[images], rows, _Window(tile_size, halo=1))
        for points in split_range(len(patches), POINTS_PER_CHUNK):
            matrix = _get_weight_transform(tile_size, x.dtype)[points].T.expand(len(weight), -1, -1)
            products = torch.bmm(tiles[points].mT, patches[points])
            _flatten_taps(grad_weight).baddbmm_(matrix, products.transpose(0, 1))
            del products  # before the next chunk's are allocated
    return grad_weight


class _WinogradConv(torch.autograd.Function):
    """Saves only the input and the weight for the backward pass, as a direct convolution does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, transposed=False).add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return (
            _convolve(grad_output, weight, transposed=True) if ctx.needs_input_grad[0] else None,
            _compute_weight_gradient(x, weight, grad_output) if ctx.needs_input_grad[1] else None,
            grad_output.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None,
        )


def winograd_conv2d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Stride 1 and padding 1. A frozen `weight` may be the result of `transform_weight`."""
    return _WinogradConv.apply(x, weight, bias)
