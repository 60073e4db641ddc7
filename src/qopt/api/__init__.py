"""The public calls, which join the steps. Each command of the `qopt` program is one of them."""
