"""Operations on that graph, with which each framework translates its own."""
