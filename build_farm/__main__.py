from build_farm.cli import main

main()
