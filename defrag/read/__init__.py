"""The read step turns the inputs into blocks of records."""
