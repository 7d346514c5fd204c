"""report.html: the report as one page that needs no other file."""
