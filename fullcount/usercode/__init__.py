"""Users' module files: loading them, and finding what they import."""
