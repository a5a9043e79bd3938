"""Step 5: a packed folder in the forms that trainers read."""
