from draplugin.cli import main

raise SystemExit(main())
