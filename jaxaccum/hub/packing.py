"""`pack`: records as rows of one length, each with as many whole texts as fit."""

import bisect
import collections
import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxaccum.base import arguments
from jaxaccum.hub.chats import BadRecordError, Reader, Text

IGNORED = -100


@dataclasses.dataclass(repr=False)
class Rows:
    """The loader that `pack` returns. Each pass over it is the next epoch, in a new order."""

    texts: list[list[np.ndarray]]  # For each row. A text has its tokens above its labels.
    length: int
    rows: int
    seed: int
    padding: int
    next_epoch: int = 0

    def __len__(self) -> int:
        return math.ceil(len(self.texts) / self.rows)

    def set_epoch(self, epoch: int) -> None:
        self.next_epoch = epoch

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        order = np.random.default_rng([self.seed, self.next_epoch]).permutation(len(self.texts))
        self.next_epoch += 1
        return (self._batch(order[at : at + self.rows]) for at in range(0, len(order), self.rows))

    def _batch(self, chosen: np.ndarray) -> dict[str, np.ndarray]:
        """Each token of padding is a text of its own, so attention spends next to nothing on it."""
        fills = {"input_ids": self.padding, "position_ids": 0, "labels": IGNORED}
        batch = {name: np.full((self.rows, self.length), x, np.int32) for name, x in fills.items()}
        for row, texts in enumerate(self.texts[index] for index in chosen):
            ids, labels = np.concatenate(texts, axis=1)
            positions = np.concatenate([np.arange(x.shape[1]) for x in texts])
            for name, values in zip(fills, (ids, positions, labels)):
                batch[name][row, : len(ids)] = values
        return batch


def pack(
    records: Iterable[Any], tokenizer: Any, *, length: int, rows: int = 1, seed: int = 0
) -> Rows:
    """Tokenises chats or texts, and packs them into rows in which they do not see each other.

    Args:
        records: A list, a `datasets.Dataset` or a DataFrame. Each record has `messages`, ShareGPT's
            `conversations`, a `prompt` and a `completion`, or a plain `text`.
        tokenizer: The model's. Its template decides a chat's tokens.
        length: The tokens in a row.
        rows: The rows in a micro-batch. The last one is filled up with rows of padding.
        seed: For the order of the rows, which is new in each epoch.

    Returns:
        A loader with a length. A batch has `input_ids`, `position_ids` and `labels`, which are not
        shifted. They are each answer with the token that ends it, and -100 elsewhere.

    Raises:
        ValueError: With its index, for a record that is malformed, too long or without an answer.
    """
    length, rows = arguments.positive_int("length", length), arguments.positive_int("rows", rows)
    if arguments.is_from(records, "pandas", "DataFrame"):
        records = records.to_dict("records")  # type: ignore[attr-defined]
    if isinstance(records, str | os.PathLike | Mapping):
        raise TypeError(
            f"records must be a list of records, got a {type(records).__name__}. For a file, use "
            "datasets.load_dataset('json', data_files=path, split='train')."
        )
    reader, texts = Reader(tokenizer), list[np.ndarray]()
    for index, record in enumerate(records):
        try:
            texts += (_tokens(text, tokenizer, length) for text in reader.texts(record))
        except BadRecordError as error:
            raise ValueError(f"Record {index} {error}") from error.__cause__
    if not texts:
        raise ValueError("There are no records to pack.")
    return Rows(_best_fit(texts, length), length, rows, seed, tokenizer.pad_token_id or 0)


def _tokens(text: Text, tokenizer: Any, length: int) -> np.ndarray:
    found = tokenizer(
        text.text, add_special_tokens=not text.is_chat, return_offsets_mapping=True, verbose=False
    )
    ids, (starts, ends) = (
        np.array(found["input_ids"], np.int32),
        np.array(found["offset_mapping"]).T,
    )
    if len(ids) > length:
        raise BadRecordError(
            f"has {len(ids)} tokens, and a row only {length}. Raise length, shorten the record, or "
            "leave it out."
        )
    is_taught = np.any([(ends > start) & (starts < end) for start, end in text.taught], axis=0)
    is_taught[0] = False  # The text before it in the row is not to predict it.
    return np.stack([ids, np.where(is_taught, ids, IGNORED)])


def _best_fit(texts: list[np.ndarray], length: int) -> list[list[np.ndarray]]:
    """The longest text first, each into the fullest row that still has room for it."""
    rows: list[list[np.ndarray]] = []
    with_room: dict[int, list[list[np.ndarray]]] = collections.defaultdict(list)
    rooms: list[int] = []  # Those that some row has, in order. There are at most `length`.
    for text in sorted(texts, key=lambda x: -x.shape[1]):
        if (at := bisect.bisect_left(rooms, text.shape[1])) == len(rooms):
            rows.append(row := [])
            room = length
        else:
            row = with_room[room := rooms[at]].pop()
            rooms[at : at + 1] = [room] * bool(with_room[room])
        row.append(text)
        if not with_room[left := room - text.shape[1]]:
            bisect.insort(rooms, left)
        with_room[left].append(row)
    return rows
