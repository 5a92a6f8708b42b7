from prefixbench.cli.main import main

main()
