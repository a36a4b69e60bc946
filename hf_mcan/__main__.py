"""`python -m hf_mcan`, the form that `torchrun -m` and `accelerate launch -m` take."""

from hf_mcan_cli.app import main

if __name__ == "__main__":
    main()
