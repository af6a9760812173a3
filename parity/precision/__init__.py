"""Half precision: the dtype that a comparison works in, and the reference's own error in it."""
