"""Python values as typed JSON, with their tensors set aside. docs/format.md specifies the encoding."""
