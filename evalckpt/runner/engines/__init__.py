"""Where jobs run. An engine takes jobs, and gives them a way to call users' code and to wait."""
