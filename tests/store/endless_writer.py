"""Appends planted records to the URL in its arguments for ever, and prints each step once it is committed."""

import sys
from itertools import count

from store.planted import record
from store.s3_server import options_for

from attnres_lens.store import RunWriter, lease

if __name__ == "__main__":
    lease.RENEW_SECONDS, lease.EXPIRY_SECONDS = 0.3, 1.5
    with RunWriter(sys.argv[1], resume=True, storage_options=options_for(sys.argv[2])) as writer:
        for step in count(writer.last_step + 1):
            writer.append(step, record(step, per_token=True))
            writer.log({step: {"loss": step, f"new{step // 3}": step}})
            writer.commit()
            print(step, flush=True)
