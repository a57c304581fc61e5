"""What tests and `diagnose` need: seeded cases, known faults, and the places in a result."""
