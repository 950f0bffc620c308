"""What the user is told: the report, warnings of fallbacks, and progress."""
