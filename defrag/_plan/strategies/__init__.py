"""Each module declares its `Strategy`s."""
