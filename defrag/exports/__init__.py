"""Writers for the file formats that trainers read."""
