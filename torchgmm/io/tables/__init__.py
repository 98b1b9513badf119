"""Table files as people save them. Nothing here imports torch."""

from .table import Table, read_table

__all__ = ["Table", "read_table"]
