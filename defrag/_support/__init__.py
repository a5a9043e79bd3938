"""What any program needs: errors, arrays, and files that are whole or absent."""
