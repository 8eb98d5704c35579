"""What particular trainers know and a plain loop does not show. None is imported by us."""
