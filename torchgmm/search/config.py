"""Every constant of the search.

They are held to two benchmarks. `python -m benchmarks optima` compares each cell with mclust's on 18 tables, of which
at most 2% may be worse, and `python -m benchmarks.truth` checks that rare, thin and numerous clusters are found.
Tolerances are in nats of log-likelihood that a fit is estimated to have left to gain.
"""

from typing import NamedTuple

# First starts
MODEL_BASED_ROWS = 600  # up to which mclust's own agglomeration, whose cost is quadratic, is affordable
KMEANS_WORK = 2e5  # densities that extra k-means starts may cost; a small grid has few neighbours to learn from
MOST_KMEANS_STARTS = 8
LLOYD_STEPS = 10
KMEANS_GREED = 4  # times the usual k-means++ draws, for a lone start: a missed cluster costs EM dozens of iterations
FULL_RANGE = 9  # with K from 1 to this, no further K - 1 and K + 1 need be searched

# Many components
MANY = 32  # above this K a split or merge changes too little of a fit to repay its cost, so a tree gives the start
TREE_COLUMNS = 60  # principal components on which it is grown
TREE_ROWS_PER_CLUSTER = 7  # a cluster of average size is then missing from the sample once in a thousand times
LARGEST_CUT = 2000  # a tree's cost is quadratic in its rows, so k-means++ starts any larger K
TREE_LLOYD_STEPS = 3
UNEQUAL_SCALES = 0.75  # effective share of the columns in a distance, below which z-scores give another partition
# Local optima of such fits differ by far more than the smaller of these, so they are run no closer.
ROUGH_PER_ROW, ROUGH_PER_PARAMETER = 0.005, 0.05

# Growing K past FULL_RANGE
MOST_COMPONENTS = LARGEST_CUT
RUNG = 1.25  # ratio of each K tried to the last
NEAR_THE_EDGE = 6  # a winner's components, from which each may span several groups; with fewer, only a tree is asked
HIDDEN_GROUP = 1e-3  # nats for each number in the data that one more component gains, at least, where groups are merged
DISTINCT = 0.1  # nats of entropy for each row, up to which a typical row is 90% sure of its cluster
LEAST_ROWS = 3  # distinct ones for each component, on average

# Latent classes, held to poLCA's best of 20 starts on four tables
CLASS_WORK = 1e7  # products of a row, a level and a class that one E-step over many starts may take
CLASS_STARTS = (10, 40)  # the fewest and the most random ones for each K
SHAKES = (12, 200)  # likewise, of the last starts around each K's best fit
SHAKE_REACH = (0.1, 1.0)  # the share of each class's profile that the nearest and the farthest of those redraw

# Subsamples
FIRST_SAMPLE = 2000  # rows
NUMBERS_PER_PARAMETER = 20  # that the first sample has at least, for the largest model
GROWTH = 8  # of each sample over the last; each then leaves the next little to do
SEARCHED_IN_FULL = 20_000  # rows up to which the last round for every cell runs on all of them
WILD_ROWS = 3  # unlike any in the sample, which get components of their own
WILD_NATS = 25.0  # by which they lie below the sample's least likely row, and one more for each column
LEAST_LIKELY_ROWS = 64  # among which new components are seeded

# How far a fit is run
TOLERANCE_PER_NAT_BEHIND = 3e-3  # how a cell's tolerance grows with its distance from the best cell
TOLERANCE_OF_A_RIVAL = 0.05  # likewise, for cells that are fitted only to see whether they beat an earlier winner
LARGE_DATA = 1.6e5  # multiplications for each component, from which iterations are dear and trailing cells run less
DEAREST = 100  # times that, beyond which they run no less
MODEL_LEADER_SHARE = 0.02  # each model's best K is quoted too, so its distance counts for this share only
LOOSEST, LOOSEST_PER_NUMBER, LOOSEST_PER_PARAMETER = 0.3, 8e-6, 3e-3  # however far behind a cell is
HOPELESS_PER_ROW = 2.0  # on wide data, a cell this many nats a row behind is exempt from LOOSEST, and gets no restarts
PATIENCE = 10  # iterations, after which a trailing degenerate fit's tolerance grows; some crawl for thousands
COMPLETE_ROWS = 4  # for each column and component; with missing cells and fewer of these, a fit may be crawling too
STEADY = 1.0  # a fit with less than this left to gain is unlikely to degenerate
SAME_OPTIMUM = 0.1  # a start that is heading for a likelihood this near its cell's best has reached it
FLOAT64_STEPS = 4  # a lone fit must end in float64, and an easy one is done after these
CONVERGENCE_ROUNDS = 20  # each can change which cell leads, and so which must run on

# Degenerate fits
SHARP_FLOOR = 1 / 16  # share of the floor at which neighbouring tied values are eight standard deviations apart


class ShortRun(NamedTuple):
    """Short-run EM: starts race, and only each cell's best goes on."""

    tolerance: float = 0.1  # even for the leaders
    gap_share: float = 0.5  # a start that trails in its cell stops once it has less than this share of the gap to gain
    abandoned_share: float = 0.07  # the slowest are not waited for; those that lead their cells run on later


class Effort(NamedTuple):
    """How many new starts of each kind a cell gets in a round of splits and merges."""

    rounds: int = 3  # small tables with degenerate fits get one more, without which over 2% of cells trail mclust's
    from_leading_models: int = 1  # at the same K
    from_random_models: int = 1
    splits: int = 2  # from K - 1
    merges: int = 2  # from K + 1
    # The best cell at each K gets more.
    best_splits: int = 9
    best_thin_splits: int = 1  # across the narrowest axis, which parts parallel bands
    best_merges: int = 3
    best_new_components: int = 2  # at the least likely rows, where a rare cluster would be
    parents: int | None = None  # only this many of the best cells are parents, except for cells without a sound fit
    only_new: bool = False  # whether other models start only from fits that have improved on these rows
    progress: float = 0.5  # nats that a cell must gain before its neighbours start from it again
    run: ShortRun = ShortRun()


# While only one start has reached the leading fit
CONFIRMING_ROUNDS, IDLE_ROUNDS = 16, 4  # in all, and in a row without progress
SHUFFLED_STARTS, SHUFFLED_SHARES = 12, (0.1, 0.5)  # for each leading fit, and the range of the rows that they move
CONFIRMING_MOVES = 24

ROUND_WORK = 4e6  # multiplications for one component's densities, times the cells that a round splits and merges
SPLIT_CHOICES = 6  # a fit with fewer components than this is also cut across its lesser axes
MERGE_CHOICES = 3  # the cheapest pairs

TO_CONVERGENCE = ShortRun(0.0, 0.0, 0.0)
ON_A_SAMPLE = ShortRun(gap_share=0.0, abandoned_share=0.0)
FIRST_STARTS = ShortRun(gap_share=0.002)  # a partition is far from any optimum, so its first steps say little
SHAKEN = ShortRun(tolerance=0.003, gap_share=0.01, abandoned_share=0.1)
AT_WILD_ROWS = ShortRun(abandoned_share=0.0)

EVERY_CELL = Effort()
EVERY_WIDE_CELL = Effort(best_splits=4, best_thin_splits=0, best_merges=2, best_new_components=1)
ON_ALL_ROWS = Effort(rounds=1, from_random_models=0, splits=1, merges=1, best_splits=3, best_merges=1)
LEADERS = Effort(
    rounds=12, from_random_models=0, best_thin_splits=0, parents=2, progress=2.0, run=ShortRun(abandoned_share=0.0)
)
ON_MORE_ROWS = LEADERS._replace(only_new=True, best_splits=5, best_merges=1)
AFTER_A_LARGE_SAMPLE = ON_MORE_ROWS._replace(parents=1, best_splits=1, best_merges=0)

# Rivals start from the clusters of the best Gaussian fits, so only the best cell at each K is split and merged.
RIVALS = Effort(
    rounds=1, from_random_models=0, splits=0, merges=0, best_splits=4, best_thin_splits=0, run=ShortRun(0.3, 0.2, 0.15)
)
RIVAL_KS = 9  # values of K, up to the winner's
RIVALS_KEPT = 3  # leading cells of each suffix that go on from a sample to more rows
RIVAL_MODELS_UP_TO = 20  # components; with more, only the winner's model gets suffixes
RIVALS_UP_TO = 100  # components; more are a codebook, and not groups with shapes
STRAY_ROWS, STRAY_SHARE = 10, 0.05  # a component below both holds stray rows rather than a group
