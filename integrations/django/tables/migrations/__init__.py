"""Django finds migrations here."""
