"""What userlock keeps in the application's SQL database. docs/database.md has the format."""
