from omlx_lite.cli.main import main

main()
