"""How far one array is from another."""
