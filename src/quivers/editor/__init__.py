"""Support for editors and notebooks. Like the checker, nothing here imports torch."""
