from gorgon.cli.main import main

main()
