from pawl_cli._main import main

main(prog_name="pawl")
