"""The asyncio edges: MQTT, the raw log, the store and delivery."""
