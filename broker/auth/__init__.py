"""Who is calling: tokens, dashboard sessions and Google identities."""
