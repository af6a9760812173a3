"""Save a run of the reference, and compare a port with it later, where torch may be absent."""
