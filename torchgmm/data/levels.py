"""When a column has few enough values to be discrete. `read_table` uses this too, so it does not import torch."""

TYPES = ("continuous", "nominal", "ordinal")
FEW_VALUES = 10  # whole numbers with no more values than this are a rating scale or codes
FEW_LEVELS = 60  # of text; enough for states or provinces
ROWS_PER_LEVEL = 5  # on average; with fewer, values repeat by chance or name the rows


def has_few_levels(levels: int, rows: float) -> bool:
    return levels <= min(FEW_LEVELS, rows / ROWS_PER_LEVEL)
