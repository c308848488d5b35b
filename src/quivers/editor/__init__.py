"""Support for editors and notebooks. Nothing here waits for torch, which only the process of `checker` imports."""
