"""Arrays in, arrays out: no files, no daisy, no database."""
