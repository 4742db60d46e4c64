from untilt.cli import main

main()
