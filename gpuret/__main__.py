from gpuret.cli import main

main()
