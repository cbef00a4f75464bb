"""The loop's state in numpy, as the references read and update it."""

from typing import TYPE_CHECKING

import numpy as np

from gorgon.formats.state import SCHEMA, Capacity


class Step:
    """One call's sizes, and an attribute for each tensor of `gorgon.formats.state`. The tensors start as zeros."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.sequences = 0
        self.level = 0
        for tensor in SCHEMA:
            setattr(self, tensor.name, np.zeros(tensor.sizes(capacity), tensor.dtype))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> np.ndarray: ...

    @property
    def rows(self) -> int:
        return int(self.row_count[0])

    @property
    def outputs(self) -> int:
        return int(self.output_count[0])

    def chain_rows(self, entry: int) -> range:
        """Returns the rows that an entry takes from its text. The last of them is the root of its tree."""
        root = self.root_row[entry]
        return range(root + 1 - self.batch_chain[entry], root + 1)

    def draft_rows(self, entry: int) -> range:
        """Returns the rows of an entry's tree below its root. A parent comes before its children."""
        root = self.root_row[entry]
        return range(root + 1, root + self.tree_size[entry])

    def children(self, entry: int, row: int) -> list[int]:
        return [child for child in self.draft_rows(entry) if self.row_parent[child] == row]

    def accepted_path(self, entry: int) -> list[int]:
        """Returns the accepted rows, from the root on. There are none if the entry sampled nothing."""
        return self.accepted_rows[entry, : self.accepted_count[entry]].tolist()
