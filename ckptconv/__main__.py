from ckptconv.cli.main import main

main()
