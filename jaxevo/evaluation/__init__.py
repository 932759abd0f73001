"""Call the user's objective on members."""
