"""What userlock does in a SQL database: checked commits and once."""
