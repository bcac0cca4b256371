"""Users' files, in any format, as typed Arrow batches."""
