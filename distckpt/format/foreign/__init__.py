"""Single files that other tools wrote: telling what they are, checking them and reading them."""
