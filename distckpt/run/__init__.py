"""A root's history: what it holds, in which order, and how directories come and go. Needs no torch."""
