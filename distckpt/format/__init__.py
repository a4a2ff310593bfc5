"""What a checkpoint looks like on storage, and the code that writes and reads it."""
