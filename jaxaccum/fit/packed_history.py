"""The history as a checkpoint stores it. Each record is encoded once, however often it is saved."""

import gzip
import io
import json
import math

from jaxaccum.fit.progress import History


class Packer:
    """Makes a gzip file with a line of JSON for each stretch of records, by column."""

    def __init__(self) -> None:
        self.settled, self.records = b"", 0

    def packed(self, history: History) -> bytes:
        # An evaluation may still write into the last record.
        if (settled := len(history["update"]) - 1) > self.records:
            self.settled += _line(history, slice(self.records, settled))
            self.records = settled
        return self.settled + _line(history, slice(self.records, None))


def _line(history: History, records: slice) -> bytes:
    text = json.dumps({name: column[records] for name, column in history.items()})
    return gzip.compress(f"{text}\n".encode(), compresslevel=1, mtime=0)


def unpacked(packed: bytes) -> History:
    history: History = {}
    for line in gzip.GzipFile(fileobj=io.BytesIO(packed)):
        earlier = len(history.get("update", ()))
        for name, values in json.loads(line).items():
            if name not in history:
                history[name] = [math.nan] * earlier
            history[name] += values
    return history
