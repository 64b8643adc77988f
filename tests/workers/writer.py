"""Appends records for ever, each filled with its own step, and prints each step once it is committed."""

import pickle
import sys
from itertools import count
from pathlib import Path

from attnres_lens.store import RunWriter


def stamped(record, step):
    return record.map(lambda values: values * 0 + step if values.dtype.kind == "f" else values, keep_attrs=True)


if __name__ == "__main__":
    record = pickle.loads(Path(sys.argv[1]).read_bytes())
    with RunWriter(sys.argv[2], resume=True) as writer:
        for step in count(writer.last_step + 1):
            writer.append(step, stamped(record, step))
            writer.log({step: {"loss": step, f"new{step // 5}": step}})
            writer.commit()
            print(step, flush=True)
