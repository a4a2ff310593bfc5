"""How the ranks of a job find and talk to each other."""
