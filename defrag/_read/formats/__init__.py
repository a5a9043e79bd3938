"""The readers. Each module declares its `InputFormat`s."""
