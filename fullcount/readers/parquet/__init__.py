"""Parquet. pyarrow reads it, and other libraries what TFX's old pyarrow cannot."""
