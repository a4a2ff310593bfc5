"""Writing a checkpoint in other tools' formats."""
