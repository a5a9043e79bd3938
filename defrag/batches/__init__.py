"""What a trainer is given, in numpy alone: row layouts, masks and serving orders."""
