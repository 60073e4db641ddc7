from qopt.cli import main

main(prog_name="qopt")
