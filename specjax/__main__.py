from specjax.cli.main import main

main()
