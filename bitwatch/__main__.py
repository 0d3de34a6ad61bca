from bitwatch.cli import main

main()
