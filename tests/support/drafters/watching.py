"""Reads what the library drafts and verifies, around its calls."""

from dataclasses import dataclass, field

import numpy as np

from gorgon.formats.state import Node


@dataclass
class Seen:
    drafts: list = field(default_factory=list)  # (text, path, the drafter's logits after both)
    tokens: dict = field(default_factory=dict)  # by (text, path): those of the logits, if they differ from row to row
    trees: list = field(default_factory=list)  # (text, the paths that the target verifies)
    accepted: list = field(default_factory=list)  # (tokens gained, the tree's depth)


def watch(engine):
    library = engine.internals.library
    seen = Seen()
    call = library.call
    lists_tokens = any(spec.name == "draft_tokens" for spec in library.manifest.tensors)

    def text(entry):
        length = library["batch_start"][entry] + library["batch_chain"][entry]
        return tuple(library["tokens"][library["batch_slot"][entry], :length].tolist())

    def path(entry, node):
        record = library["nodes"][entry, node]
        return (*path(entry, record[Node.PARENT]), int(record[Node.TOKEN])) if node > 0 else ()

    def tree(entry):
        root = library["root_row"][entry]
        return [path(entry, node) for node in library["row_node"][root + 1 : root + library["tree_size"][entry]]]

    def watched(name, sequences, level=0):
        # An expansion lays out the next one's rows, so its own are read first.
        outputs = range(library["output_count"][0] if name.startswith("expand") else 0)
        nodes = [(library["output_entry"][i], library["row_node"][library["output_row"][i]]) for i in outputs]
        call(name, sequences, level)
        for output, (entry, node) in enumerate(nodes):
            seen.drafts.append((text(entry), path(entry, node), np.array(library["draft_logits"][output])))
            if lists_tokens:
                seen.tokens[seen.drafts[-1][:2]] = np.array(library["draft_tokens"][output])
        for entry in range(sequences if name == "accept" else 0):
            if paths := tree(entry):
                seen.trees.append((text(entry), paths))
                seen.accepted.append((int(library["accepted_count"][entry]), max(map(len, paths))))

    library.call = watched
    return seen


def blocks_of(seen):
    """Returns the logits of each block's rows, by the text before it."""
    rows = {}
    for text, _, logits in seen.drafts:
        rows.setdefault(text, []).append(logits)
    return rows
