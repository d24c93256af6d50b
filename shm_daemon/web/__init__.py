"""The live page, the report, and the panels that they share."""
