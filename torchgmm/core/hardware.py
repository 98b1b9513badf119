"""Sizes at which one way to compute overtakes another. They were timed on two CPU cores, and change no answer."""

# Tiles of rows
TILE_CELLS = {"cpu": 2**19, "gpu": 2**25}  # numbers in one working matrix: a CPU's cache, or few launches on a GPU
SLAB_CELLS = 160_000  # numbers that one core's own cache holds
LONGEST_SUM = 2**13  # rows that one float32 product adds up before float64 takes over
TRANSPOSE_BELOW = 24  # columns, from which transposing the rows costs more than it saves
FEW_LOGS = 5000  # logarithms that take less time than multiplying their arguments first would save

# Batches of fits
BATCH_OVERHEAD = 4e7  # multiplications that cost as much as one more batch's bookkeeping
SHORTCUT_FROM = 1e6  # multiplications from which the linear and spherical routes repay their setting up
DROPPING_COST = 4e5  # densities that cost as much as taking the finished fits out of a batch
GPU_SPEEDUP = 50  # a guess at how much cheaper a density is on a GPU; it only says when to drop finished fits
CHEAP_E_STEP = 1e5  # densities, up to which a subsample saves nothing
SOFTMAX = 30  # multiplications in a product that cost as much as turning one density into a responsibility
MISSING_PAIR = 80  # likewise, for each pair of a row's missing cells under a full covariance

# Choosing a GPU. An iteration is some 250 operators and 8 waits (`python -m benchmarks counts`), or about 2 ms there
# however small the job, and a search's 150 or so must also repay the second that CUDA takes to start.
GPU_STEP = 1.5e8  # multiplications in a typical E-step, which take a CPU about 5 ms
SAMPLE_ROWS, WHOLE_STEPS = 2000, 1 / 30  # most of a search's E-steps read a sample, and this share reads all rows

# float32 must be followed by steps in float64, which only a job of this size repays.
FLOAT32_ROWS = 1000
FLOAT32_WORK = 5e5  # rows × components × columns

# Sums over rows
LISTS_FROM = 6  # columns, beyond which it pays to list each component's own rows
BY_LABEL_FROM = 12  # components to a fit, from which hard assignments add up faster by label than by a product
GROUP_ROWS = 128  # of each known group in a chunk, to repay a matrix product of its own


def density_cost(d: int, full: bool) -> float:
    """Multiplications for one row of d columns under one component."""
    return SOFTMAX + (d * (d + 3) / 2 if full else 2 * d)
