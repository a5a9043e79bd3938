"""A packed folder in the forms that trainers read."""
