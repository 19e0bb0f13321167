from shardwell.cluster.cli.main import main

main()
