"""How each handler is locked: its markers, the rules that name it, and its calls."""
