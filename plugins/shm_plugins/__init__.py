"""The built-in plugins. They load by entry point, as a stranger's would."""
