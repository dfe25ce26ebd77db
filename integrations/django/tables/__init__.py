"""The app that has the tables of checked commits. List it in INSTALLED_APPS, then migrate."""
