from gpumuster.cli.main import main

raise SystemExit(main())
