"""Select, verify, load and launch. Nothing here compiles, writes to a store, or imports a compiler."""
