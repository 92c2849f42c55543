"""A policy behind openpi's websocket protocol, and recorded episodes replayed through the same path."""
