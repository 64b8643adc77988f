from attnres_lens.cli import main

raise SystemExit(main())
