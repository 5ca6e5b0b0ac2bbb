"""What can be asked of a bundle. Each module is named after its command."""
