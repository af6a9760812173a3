"""The bundled ports. They install as ``parity_models`` and register as any other package's do."""
