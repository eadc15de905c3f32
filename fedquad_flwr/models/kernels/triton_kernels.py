"""The Triton kernels of `gpu_block`. None adds atomically, so a run's bits repeat.

Activations are (pixels, CHANNELS) in memory. A kernel takes BLOCK pooling windows at a time, each
of POOL x POOL pixels. With INPUTS above 0, `x` is the images and the kernel convolves them itself,
so the first convolution's output is never stored.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

TAPS = constexpr(32)  # room for a 3x3 patch of three channels


@triton.jit
def _pixel(
    window: tensor, corner: constexpr, WIDTH: constexpr, POOL: constexpr
) -> tuple[tensor, tensor]:
    """The row, counted through all images, and the column of one corner of each window."""
    across: constexpr = WIDTH // POOL
    return window // across * POOL + corner // POOL, window % across * POOL + corner % POOL


@triton.jit
def _places(row: tensor, column: tensor, WIDTH: constexpr, CHANNELS: constexpr) -> tensor:
    return (row.to(tl.int64) * WIDTH + column)[:, None] * CHANNELS + tl.arange(0, CHANNELS)[None, :]


@triton.jit
def _patches(
    x: tensor, row: tensor, column: tensor, live: tensor,
    HEIGHT: constexpr, WIDTH: constexpr, INPUTS: constexpr,
) -> tensor:  # fmt: skip
    """Each pixel's 3x3 patch, with zeros beyond the image and up to TAPS values."""
    tap = tl.arange(0, TAPS)[None, :]
    down, right = tap // (3 * INPUTS) - 1, tap // INPUTS % 3 - 1
    y, across = (row % HEIGHT)[:, None] + down, column[:, None] + right
    inside = live[:, None] & (down < 2) & (y >= 0) & (y < HEIGHT) & (across >= 0) & (across < WIDTH)
    centre = x + ((row.to(tl.int64) * WIDTH + column) * INPUTS)[:, None]
    return tl.load(centre + ((down * WIDTH + right) * INPUTS + tap % INPUTS), inside, 0.0)


@triton.jit
def _filters(weight: tensor, kind: constexpr, CHANNELS: constexpr, INPUTS: constexpr) -> tensor:
    tap = tl.arange(0, TAPS)[:, None]
    places = weight + tl.arange(0, CHANNELS)[None, :] * (9 * INPUTS) + tap
    return tl.load(places, tap < 9 * INPUTS, 0.0).to(kind)


@triton.jit
def _convolved(
    x: tensor, filters: tensor, window: tensor, live: tensor, corner: constexpr,
    HEIGHT: constexpr, WIDTH: constexpr, CHANNELS: constexpr, POOL: constexpr, INPUTS: constexpr,
) -> tensor:  # fmt: skip
    """What BatchNorm reads at one corner of each window, in fp32; zeros past the last window."""
    row, column = _pixel(window, corner, WIDTH, POOL)
    if INPUTS > 0:
        patches = _patches(x, row, column, live, HEIGHT, WIDTH, INPUTS)
        found = tl.dot(patches.to(filters.dtype), filters, input_precision="ieee")
    else:
        found = tl.load(x + _places(row, column, WIDTH, CHANNELS), live[:, None], 0.0)
    return found.to(tl.float32)


@triton.jit
def _row(table: tensor, number: constexpr, CHANNELS: constexpr) -> tensor:
    return tl.load(table + number * CHANNELS + tl.arange(0, CHANNELS))[None, :]


@triton.jit
def _store_sums(parts: tensor, first: tensor, second: tensor, CHANNELS: constexpr) -> None:
    own = parts + tl.program_id(0) * 2 * CHANNELS + tl.arange(0, CHANNELS)
    tl.store(own, tl.sum(first, 0))
    tl.store(own + CHANNELS, tl.sum(second, 0))


@triton.jit(do_not_specialize=["windows"])
def moments(
    x: tensor, weight: tensor, windows: tensor, out: tensor, parts: tensor,
    HEIGHT: constexpr, WIDTH: constexpr, CHANNELS: constexpr, POOL: constexpr, INPUTS: constexpr,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """Each program's sums of the values and of their squares."""
    filters = _filters(weight, out.dtype.element_ty, CHANNELS, INPUTS)
    sums, squares = tl.zeros((BLOCK, CHANNELS), tl.float32), tl.zeros((BLOCK, CHANNELS), tl.float32)
    pixels = windows * (POOL * POOL)
    for start in range(tl.program_id(0) * BLOCK, pixels, tl.num_programs(0) * BLOCK):
        pixel = start + tl.arange(0, BLOCK)
        value = _convolved(x, filters, pixel, pixel < pixels, 0, HEIGHT, WIDTH, CHANNELS, 1, INPUTS)
        sums += value
        squares += value * value
    _store_sums(parts, sums, squares, CHANNELS)


@triton.jit(do_not_specialize=["programs", "pixels"])
def settle(
    parts: tensor, programs: tensor, pixels: tensor, gain: tensor, bias: tensor,
    running_mean: tensor, running_variance: tensor, batches: tensor, momentum: tensor, eps: tensor,
    statistics: tensor,
    CHANNELS: constexpr, TRAINING: constexpr, MOST_PROGRAMS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Write the mean, 1 / deviation, scale and shift; in training, update the running ones."""
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mean, variance = tl.load(running_mean + channel), tl.load(running_variance + channel)
    if TRAINING:
        program, count = tl.arange(0, MOST_PROGRAMS)[:, None], pixels.to(tl.float64)
        places, live = parts + program * 2 * CHANNELS + channel[None, :], program < programs
        centre = tl.sum(tl.load(places, live, 0.0).to(tl.float64), 0) / count
        square = tl.sum(tl.load(places + CHANNELS, live, 0.0).to(tl.float64), 0) / count
        spread = tl.abs(square - centre * centre)
        unbiased = (spread * count / (count - 1)).to(tl.float32)
        tl.store(running_mean + channel, mean + momentum * (centre.to(tl.float32) - mean))
        tl.store(running_variance + channel, variance + momentum * (unbiased - variance))
        tl.store(batches, tl.load(batches) + 1, tl.program_id(0) == 0)
        mean, variance = centre.to(tl.float32), spread.to(tl.float32)
    precision = 1 / tl.sqrt_rn(variance + eps)
    scale = tl.load(gain + channel) * precision
    tl.store(statistics + channel, mean)
    tl.store(statistics + CHANNELS + channel, precision)
    tl.store(statistics + 2 * CHANNELS + channel, scale)
    tl.store(statistics + 3 * CHANNELS + channel, tl.load(bias + channel) - mean * scale)


@triton.jit(do_not_specialize=["windows"])
def pooled(
    x: tensor, weight: tensor, windows: tensor, statistics: tensor, out: tensor, winners: tensor,
    standard: tensor,
    HEIGHT: constexpr, WIDTH: constexpr, CHANNELS: constexpr, POOL: constexpr, INPUTS: constexpr,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """The block's output. For the gradient, `winners` gets the first corner that gave it, or -1
    where ReLU did, and `standard` gets that corner's standardised value."""
    filters = _filters(weight, out.dtype.element_ty, CHANNELS, INPUTS)
    scale, shift = _row(statistics, 2, CHANNELS), _row(statistics, 3, CHANNELS)
    window = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, places = window < windows, _places(window, 0, 1, CHANNELS)
    top, source = tl.zeros((BLOCK, CHANNELS), tl.float32), tl.zeros((BLOCK, CHANNELS), tl.float32)
    winner = tl.full((BLOCK, CHANNELS), -1, tl.int32)
    for corner in tl.static_range(POOL * POOL):
        value = _convolved(x, filters, window, live, corner, HEIGHT, WIDTH, CHANNELS, POOL, INPUTS)
        normalised = value * scale + shift
        wins = normalised > top
        winner, source = tl.where(wins, corner, winner), tl.where(wins, value, source)
        top = tl.maximum(top, normalised, propagate_nan=tl.PropagateNan.ALL)
    tl.store(out + places, top, live[:, None])
    if winners is not None:
        mean, precision = _row(statistics, 0, CHANNELS), _row(statistics, 1, CHANNELS)
        tl.store(winners + places, winner, live[:, None])
        tl.store(standard + places, (source - mean) * precision, live[:, None])


@triton.jit(do_not_specialize=["windows"])
def norm_gradient(
    of_out: tensor, winners: tensor, standard: tensor, windows: tensor, parts: tensor,
    CHANNELS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Each program's part of the gradients of BatchNorm's bias and gain."""
    of_bias = tl.zeros((BLOCK, CHANNELS), tl.float32)
    of_gain = tl.zeros((BLOCK, CHANNELS), tl.float32)
    for start in range(tl.program_id(0) * BLOCK, windows, tl.num_programs(0) * BLOCK):
        window = start + tl.arange(0, BLOCK)
        live, places = (window < windows)[:, None], _places(window, 0, 1, CHANNELS)
        won = tl.load(winners + places, live, -1) >= 0
        passed = tl.where(won, tl.load(of_out + places, live, 0.0).to(tl.float32), 0.0)
        of_bias += passed
        of_gain += passed * tl.load(standard + places, live, 0.0)
    _store_sums(parts, of_bias, of_gain, CHANNELS)


@triton.jit(do_not_specialize=["windows"])
def input_gradient(
    x: tensor, weight: tensor, windows: tensor, statistics: tensor, of_out: tensor, winners: tensor,
    of_norm: tensor, share: tensor, result: tensor,
    HEIGHT: constexpr, WIDTH: constexpr, CHANNELS: constexpr, POOL: constexpr, INPUTS: constexpr,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """The gradient of `x`, or with INPUTS each program's part of that of `weight`.

    `share` is a pixel's weight in the batch's mean and variance.
    """
    kind: constexpr = of_out.dtype.element_ty
    filters = _filters(weight, kind, CHANNELS, INPUTS)
    mean, scale = _row(statistics, 0, CHANNELS), _row(statistics, 2, CHANNELS)
    level = _row(of_norm, 0, CHANNELS) * share
    slope = _row(of_norm, 1, CHANNELS) * share * _row(statistics, 1, CHANNELS)
    of_filters = tl.zeros((CHANNELS, TAPS), tl.float32)
    pixels = windows * (POOL * POOL)
    for start in range(tl.program_id(0) * BLOCK, pixels, tl.num_programs(0) * BLOCK):
        pixel = start + tl.arange(0, BLOCK)
        live, row, column = pixel < pixels, pixel // WIDTH, pixel % WIDTH
        window = _places(row // POOL, column // POOL, WIDTH // POOL, CHANNELS)
        corner = (row % POOL * POOL + column % POOL)[:, None]
        won = tl.load(winners + window, live[:, None], -1) == corner
        passed = tl.where(won, tl.load(of_out + window, live[:, None], 0.0), 0.0)
        value = _convolved(x, filters, pixel, live, 0, HEIGHT, WIDTH, CHANNELS, 1, INPUTS)
        of_value = (scale * (passed - level - (value - mean) * slope)).to(kind)
        if INPUTS > 0:
            patches = _patches(x, row, column, live, HEIGHT, WIDTH, INPUTS).to(kind)
            of_filters = tl.dot(tl.trans(of_value), patches, of_filters, input_precision="ieee")
        else:
            tl.store(result + _places(row, column, WIDTH, CHANNELS), of_value, live[:, None])
    if INPUTS > 0:
        channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
        tap = tl.arange(0, TAPS)[None, :]
        tl.store(result + channel * (9 * INPUTS) + tap, of_filters, tap < 9 * INPUTS)
