"""What a root holds, in which order, and how its directories come and go. Needs no torch."""
