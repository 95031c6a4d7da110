"""Parameters in, statistics out: batching, seeding and failures."""
