"""Events as they arrive, the rulings on them, and which of them count."""
