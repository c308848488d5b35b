"""Tables and dicts become checked arrays on named axes."""

from quivers.data.alignment import align, locate
from quivers.data.files import read_data, read_table
from quivers.data.needs import Dataset, Label, Need, Object
from quivers.data.snapshot import Snapshot
from quivers.data.writing import write_table

__all__ = [
    "Dataset",
    "Label",
    "Need",
    "Object",
    "Snapshot",
    "align",
    "locate",
    "read_data",
    "read_table",
    "write_table",
]
