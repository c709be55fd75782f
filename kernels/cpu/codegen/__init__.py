"""From Python to machine code: the vector type, its functions, register tiles and the compiler."""
