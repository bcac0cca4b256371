"""What comparing statistics with a schema and with each other finds."""
