from ort_strategy.cli import main

raise SystemExit(main())
