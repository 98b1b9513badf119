import pytest

from torchgmm import read_table


@pytest.fixture
def read(tmp_path):
    """Write text to a file and read it as a table."""

    def write_and_read(text, name="table.csv", encoding="utf-8", **options):
        path = tmp_path / name
        path.write_bytes(text.encode(encoding))
        return read_table(path, **options)

    return write_and_read
