"""Each module declares its `ExportFormat`s."""
