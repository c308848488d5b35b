"""Tables and dicts become checked arrays on named axes."""

from quivers.data.alignment import align, locate
from quivers.data.cache import CacheKey
from quivers.data.dataset import Dataset, Need, Object
from quivers.data.labels import Label
from quivers.data.read import read_data, read_table
from quivers.data.write import write_table

__all__ = [
    "CacheKey",
    "Dataset",
    "Label",
    "Need",
    "Object",
    "align",
    "locate",
    "read_data",
    "read_table",
    "write_table",
]
