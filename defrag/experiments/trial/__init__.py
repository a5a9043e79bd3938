"""`trial` trains small models on several packings and compares their held-out losses."""
