"""Hooks: where alarms are sent."""
