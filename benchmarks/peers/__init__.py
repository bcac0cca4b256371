"""What a user could run instead. Each is a script, and none imports more than it needs."""
