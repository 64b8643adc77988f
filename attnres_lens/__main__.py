"""Run the command line as `python -m attnres_lens`, which is the form that `torchrun` needs."""

from attnres_lens.cli import main

raise SystemExit(main())
