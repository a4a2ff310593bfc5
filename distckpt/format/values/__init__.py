"""Python values as typed JSON, with their tensors set aside. docs/values.md specifies the encoding."""
