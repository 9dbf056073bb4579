"""Workers on a Ray cluster. Only `service` may be imported without Ray."""
