"""The native CPU core: its loader, its Python bindings and its C++ sources."""
