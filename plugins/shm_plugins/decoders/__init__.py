"""Decoders: MQTT payloads to blocks of samples."""
